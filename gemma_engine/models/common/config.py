"""What reading a config needs in any format."""

from gemma_engine.types import LayerSpec

MOST_LAYERS = 1024  # a damaged count must not fill the memory with specs


class UnsupportedError(Exception):
    """A model needs a feature that its family lacks. The message names it: "a mixture of experts"."""


def check_depth(count: int) -> int:
    if not (isinstance(count, int) and 0 < count <= MOST_LAYERS):
        raise ValueError(f"it claims {count!r} layers")
    return count


def equal_layers(spec: LayerSpec, count: int) -> tuple[LayerSpec, ...]:
    return (spec,) * check_depth(count)
