"""Images as the engine takes them, and the shape of the tower that turns them into soft tokens."""

from dataclasses import dataclass, field, replace
from typing import Literal

from gemma_engine.types.model import ModelConfig

Detail = Literal["auto", "low", "high", "original"]


@dataclass(frozen=True)
class TowerConfig:
    kind: str  # GGUF's name for it
    layers: int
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
    two_way: Literal["none", "local", "all"] = (
        "none"  # the decoder's layers in which a view sees itself whole
    )
    clamps: bool = False  # what goes into and comes out of each matrix
    standardises: bool = False  # its output
    longest_side: int = 0  # of an image that is cut into tiles

    def applied_to(self, decoder: ModelConfig) -> ModelConfig:
        """The decoder as it runs beside this tower. Text gives the same bits as without."""
        layers = (
            replace(spec, ahead=self.most_tokens - 1)
            if self.two_way == "all" or (self.two_way == "local" and spec.window)
            else spec
            for spec in decoder.layers
        )
        return replace(decoder, layers=tuple(layers))


@dataclass(frozen=True)
class ImageSpan:
    """One view of an image, as the tower takes it, and the prompt's positions that its soft tokens fill."""

    start: int
    stop: int
    size: tuple[int, int]  # width and height
    pixels: bytes = field(repr=False, compare=False)  # RGB, row by row
    digest: bytes  # of the size and the pixels
