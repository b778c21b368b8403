"""Images as the engine takes them, and the shape of the tower that turns them into soft tokens."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from gemma_engine.types.model import LayerSpec, ModelConfig

Detail = Literal["auto", "low", "high", "original"]


@dataclass(frozen=True)
class TowerConfig:
    kind: str  # GGUF's name for it
    num_layers: int
    width: int
    heads: int
    head_dim: int
    ffn_width: int
    patch: int  # pixels along a patch's side
    cell: int  # patches along the side of the square that becomes one soft token
    positions: int  # learned ones, along a side
    output_width: int
    most_tokens: int  # of one view
    norm_eps: float = 1e-6
    # The decoder's layers in which a view sees itself whole.
    two_way: Literal["none", "local", "all"] = "none"
    clamps: bool = False  # what goes into and comes out of each matrix
    standardises: bool = False  # its output
    longest_side: int | None = None  # of an image that is cut into tiles

    def applied_to(self, decoder: ModelConfig) -> ModelConfig:
        """The decoder as it runs beside this tower. Text gives the same bits as without."""

        def applied(spec: LayerSpec) -> LayerSpec:
            is_two_way = self.two_way == "all" or (self.two_way == "local" and spec.window)
            return replace(spec, ahead=self.most_tokens - 1) if is_two_way else spec

        return replace(decoder, layers=tuple(map(applied, decoder.layers)))


@dataclass(frozen=True)
class View:
    """An image, or a part of one, as the tower takes it. It fills one span."""

    size: tuple[int, int]  # width and height
    pixels: bytes = field(repr=False)  # RGB, row by row

    @property
    def data(self) -> bytes:
        return self.pixels

    def digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.size).encode())
        digest.update(self.pixels)
        return digest.digest()


class UndecodedView(Protocol):
    """A view that is still a part of its file: the cache will likely spare its pixels, or they are many."""

    @property
    def size(self) -> tuple[int, int]: ...

    @property
    def data(self) -> bytes:
        """The file, which the other views of its picture share."""

    def decode(self) -> View: ...
