"""A low-rank update of one matrix."""

from dataclasses import dataclass
from functools import cache

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.tensors import Tensor, computed_tensor


@dataclass(frozen=True)
class Lora:
    """Adds `scale * up @ down`."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank)
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def check_fit(self, shape: tuple[int, ...], base: str) -> None:
        if (self.up.shape, self.down.shape) != ((shape[0], self.rank), (self.rank, *shape[1:])):
            raise ModelError(
                f"{self.up.name} and {self.down.name} have the shapes {self.up.shape} and {self.down.shape}, "
                f"but that matrix of {base} is {shape}. Use the model that the adapter was trained on."
            )

    def added_to(self, matrix: Tensor) -> Tensor:
        down = cache(self.down.read)
        return computed_tensor(
            matrix.name,
            matrix.shape,
            lambda rows: matrix.read(rows) + self.scale * self.up.read(rows) @ down(),
        )
