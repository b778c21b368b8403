"""Gemma and other decoders on CPUs. Importing this package does not import JAX; using `Engine` does."""

from typing import TYPE_CHECKING

from gemma_engine.core.generation import Generation
from gemma_engine.errors import ModelError, RequestError

if TYPE_CHECKING:
    from gemma_engine.core.engine import Engine

__version__ = "0.1.0"
__all__ = ["Engine", "Generation", "ModelError", "RequestError"]


def __getattr__(name: str) -> object:
    if name == "Engine":
        from gemma_engine.core.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
