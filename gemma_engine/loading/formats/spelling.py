"""One way in which a file may hold a tensor, as `TensorNames` writes it, and how to get it out."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

import numpy as np

from gemma_engine.loading.formats.tensors import RowReader, Tensor, whole_tensor
from gemma_engine.models.common import Format, TensorNames

_GRAMMAR = re.compile(
    r"(?P<name>[^\[@:]*)"
    r"(\[(?P<piece>\d+)(?P<by_head> of each head)?\])?"
    r"(@(?P<place>[\d,]+))?"
    r"(:(?P<order>.+))?"
)

Shape = tuple[int, ...]
Opener = Callable[[Tensor], RowReader]


@dataclass(frozen=True)
class Spelling:
    text: str
    name: str
    piece: int | None = None
    is_by_head: bool = False
    place: tuple[int, ...] = ()
    order: str | None = None

    @classmethod
    def parse(cls, text: str) -> Spelling:
        parts = _GRAMMAR.fullmatch(text)
        assert parts
        return cls(
            text=text,
            name=parts["name"],
            piece=int(parts["piece"]) if parts["piece"] else None,
            is_by_head=bool(parts["by_head"]),
            place=tuple(map(int, parts["place"].split(","))) if parts["place"] else (),
            order=parts["order"],
        )

    def among(self, stored: Container[str]) -> Spelling | None:
        """As it applies to a file with these names, if at all. Orbax's reader cuts out pieces itself."""
        if self.text in stored:
            return Spelling(self.text, name=self.text)
        return self if self.name in stored else None

    def extract(self, stored: Tensor, shape: Shape, head_dim: int, open_stack: Opener) -> Tensor | None:
        """What it means of the stored tensor, as near to that shape as can be; None if it means nothing."""
        if self.piece is not None:
            return self._piece_of(stored, shape[0], head_dim)
        if self.place or self.order or len(stored.shape) != len(shape):
            return self._rearranged(stored, shape, open_stack)
        return stored

    def of_each_head(self, joined: Tensor, rows: int, head_dim: int) -> Tensor:
        """Its piece of a matrix that has two, each of so many rows in all."""
        assert self.piece is not None
        if joined.shape[0] != 2 * rows:
            raise ValueError(f"{joined.name} has {joined.shape[0]} rows, not {2 * rows}")
        by_head = replace(joined, shape=(rows // head_dim, 2 * head_dim, *joined.shape[1:]))
        return by_head.piece(self.piece, head_dim).flattened()

    def _piece_of(self, joined: Tensor, rows: int, head_dim: int) -> Tensor | None:
        assert self.piece is not None
        if self.is_by_head:
            return self.of_each_head(joined, rows, head_dim)
        rows_each = rows // math.prod(joined.shape[:-2])  # experts are a stack of such matrices
        if joined.shape[-2] % rows_each or (self.piece + 1) * rows_each > joined.shape[-2]:
            return None
        return joined.piece(self.piece, rows_each).flattened()

    def _rearranged(self, stored: Tensor, shape: Shape, open_stack: Opener) -> Tensor | None:
        """Neighbouring axes are merged as needed. Only that alone can be done without holding it whole."""
        if not (self.place or self.order) and stored.flattened().shape[1:] == shape[1:] != ():
            return stored.flattened()
        depth = len(self.place)
        if depth > len(stored.shape) or any(map(int.__ge__, self.place, stored.shape)):
            return None
        found = self._reordered(np.broadcast_to(False, stored.shape[depth:])).shape
        if math.prod(found) != math.prod(shape) or shape[0] not in (1, *accumulate(found, mul)):
            return None
        return whole_tensor(stored.name, shape, lambda: self._reordered(self._read(stored, open_stack)))

    def _read(self, stored: Tensor, open_stack: Opener) -> np.ndarray:
        depth = len(self.place)
        if not 0 < depth < len(stored.shape):
            return stored.read().reshape(stored.shape)[self.place]
        rows = math.prod(stored.shape[depth:-1])
        first = int(np.ravel_multi_index(self.place, stored.shape[:depth])) * rows
        values = stored.decode(open_stack(stored)(slice(first, first + rows)))
        return np.asarray(values, np.float32).reshape(stored.shape[depth:])

    def _reordered(self, values: np.ndarray) -> np.ndarray:
        if self.order is None:
            return values
        if self.order != "chw":
            return np.einsum(self.order.replace(">", "->"), values)
        if values.ndim == 4 and values.shape[1] != 3 == values.shape[3]:  # MLX keeps the channels last
            return values
        rows = values.shape[:1] if values.ndim > 1 else ()
        return values.reshape(*rows, 3, -1).swapaxes(-1, -2)


def spellings_of(names: TensorNames, format: Format, layer: int) -> list[Spelling]:
    return [Spelling.parse(text) for text in getattr(names, format).replace("{}", str(layer)).split("|")]
