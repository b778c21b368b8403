"""From interventions to the vectors that a step adds. This can take seconds, so any thread may do it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from gemma_engine.execution.head import Head
from gemma_engine.execution.hooks import Edit
from gemma_engine.lens.jacobians import Jacobians
from gemma_engine.types import Intervention

_REMEMBERED = 1024  # directions: more than the most that one request has, so that its choices share them


class Editor:
    def __init__(self, final_gains: np.ndarray, head: Head, jacobians: Jacobians | None) -> None:
        self._final_gains, self._head, self._jacobians = final_gains, head, jacobians
        self.direction = lru_cache(_REMEMBERED)(self._direction)

    def edits(self, interventions: Sequence[Intervention]) -> list[Edit]:
        return [self._edit(each, layer) for each in interventions for layer in each.layers]

    def _direction(self, token: int, layer: int, jacobian: bool) -> np.ndarray:
        """The unit step in that layer's output that most raises the token's logit above the rest."""
        vector = self._final_gains * (self._head.rows([token])[0] - self._mean_row)
        if jacobian and self._jacobians:
            vector = self._jacobians.pull_back(vector, layer)
        return vector / np.sqrt((vector * vector).sum()).clip(1e-30)

    def _edit(self, intervention: Intervention, layer: int) -> Edit:
        units = [self.direction(token, layer, intervention.jacobian) for token in intervention.tokens]
        source, target, alpha = units[0], units[-1], intervention.alpha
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
