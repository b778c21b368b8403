"""An array that a model reads, and the stored tensors that it is made of."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Weight:
    """Its parts are joined along their first axis, so that one product serves them all."""

    parts: Mapping[str, tuple[int, ...]]  # shapes, by the role that a family's `tensor_names` knows
    interleaved: bool = False  # the parts take turns, a panel of rows each
    is_gain: bool = False  # of a norm, which a family may store less one
    is_sensitive: bool = False  # it stays bf16 at every precision
    needs_q8: bool = False  # it is small, and rounding it to four bits would cost much accuracy
    share_read: float = 1.0  # by one token
    typical: float = 1.0  # what a random model has in a vector

    @property
    def shape(self) -> tuple[int, ...]:
        """(outputs, inputs) for a matrix, which is packed. A vector stays float32."""
        first, *_ = self.parts.values()
        return sum(shape[0] for shape in self.parts.values()), *first[1:]

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2
