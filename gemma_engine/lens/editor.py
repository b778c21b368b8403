"""From interventions to the vectors that a step adds. This can take seconds, so any thread may do it."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np

from gemma_engine.execution.head import Head
from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.lens.jacobians import Jacobians
from gemma_engine.ops import Ops
from gemma_engine.types import Edit, Intervention

_REMEMBERED = 1024  # directions: more than the most that one request has, so that its choices share them
_ROWS_AT_ONCE = 64
_IN_THE_SPAN = 1e-4  # of a vector: less than this is left of one that the others already span


class Editor:
    def __init__(self, final_gains: np.ndarray, head: Head, jacobians: Jacobians | None, ops: Ops) -> None:
        self._final_gains = final_gains
        self._head = head
        self._jacobians = jacobians
        self.direction = lru_cache(_REMEMBERED)(self._direction)
        if jacobians:
            self._input = aligned_zeros((_ROWS_AT_ONCE, len(final_gains)), np.float32)
            self._multiply = compile_for(ops.linear, self._input, jacobians.stack, 0, 0)

    def edits(self, interventions: Sequence[Intervention]) -> list[Edit]:
        return [self._edit(each, layer) for each in interventions for layer in each.layers]

    def prepare_for_removals(self, jacobian: bool) -> None:
        """Work out now what `removals` needs, which is called within a step."""
        _ = self._mean_row, jacobian and self._jacobians and self._jacobians.transposed

    def removals(self, tokens: Mapping[int, list[int]], layer: int, jacobian: bool) -> list[Edit]:
        """For each position, edits that project out its tokens' directions, which are made orthogonal."""
        distinct = list(dict.fromkeys(chain(*tokens.values())))
        vectors = self._final_gains * (self._head.rows(distinct) - self._mean_row)
        directions = dict(
            zip(distinct, self._pulled_back(vectors, layer) if jacobian else vectors, strict=True)
        )
        return [
            Edit(layer, unit, -unit, position)
            for position, own in tokens.items()
            for unit in _orthonormal([directions[token] for token in own])
        ]

    def _pulled_back(self, vectors: np.ndarray, layer: int) -> np.ndarray:
        if not self._jacobians or (slot := self._jacobians.slots.get(layer)) is None:
            return vectors
        for some in np.split(vectors, range(_ROWS_AT_ONCE, len(vectors), _ROWS_AT_ONCE)):
            self._input[: len(some)] = some
            pulled_back = self._multiply(self._input, self._jacobians.transposed, slot, len(some))
            some[...] = np.asarray(pulled_back)[: len(some)]
        return vectors

    def _direction(self, token: int, layer: int, jacobian: bool) -> np.ndarray:
        """The unit step in that layer's output that most raises the token's logit above the rest."""
        vector = self._final_gains * (self._head.rows([token])[0] - self._mean_row)
        if jacobian and self._jacobians:
            vector = self._jacobians.pull_back(vector, layer)
        return vector / np.sqrt((vector * vector).sum()).clip(1e-30)

    def _edit(self, intervention: Intervention, layer: int) -> Edit:
        units = [self.direction(token, layer, intervention.jacobian) for token in intervention.tokens]
        source = units[0]
        target = units[-1]
        alpha = intervention.alpha
        match intervention.kind:
            case "steer":  # never by more than the state's own norm
                return Edit(layer, None, max(-1.0, min(alpha, 1.0)) * target)
            case "ablate":
                return Edit(layer, source, -alpha * source)
            case "swap":
                return Edit(layer, source, alpha * (target - source))

    @cached_property
    def _mean_row(self) -> np.ndarray:
        return self._head.mean_row()


def _orthonormal(vectors: list[np.ndarray]) -> np.ndarray:
    """Gram-Schmidt by hand, since LAPACK would choose the order of the sums by its CPU."""
    basis = np.empty((0, len(vectors[0]) if vectors else 0))
    for vector in np.array(vectors, np.float64):
        rest = vector - ((basis * vector).sum(axis=1, keepdims=True) * basis).sum(axis=0)
        if (length := np.sqrt((rest * rest).sum())) > _IN_THE_SPAN * np.sqrt((vector * vector).sum()):
            basis = np.vstack([basis, rest / length])
    return basis.astype(np.float32)
