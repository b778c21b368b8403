"""What a family's audio tower supplies. Its rows are the tokens of one clip, in order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from gemma_engine.layers.context import AudioContext
from gemma_engine.layers.weight import Stack, Weight, tower_stacks
from gemma_engine.ops import Int, Lazy
from gemma_engine.types import AudioConfig

if TYPE_CHECKING:
    from jax import Array


class AudioLayers(ABC):
    @abstractmethod
    def outer_weights(self, config: AudioConfig) -> dict[str, Weight]:
        """Those that belong to no layer."""

    def layer_weights(self, config: AudioConfig) -> dict[str, Weight]:
        return {}

    @abstractmethod
    def count_tokens(self, num_samples: int) -> int: ...

    @abstractmethod
    def enter(self, ctx: AudioContext, samples: Array, first_token: Int, num_samples: Int) -> Lazy:
        """The stream of some tokens, from a row of samples for the token before them, and one for each.

        The samples go from -1 to 1, and are zeros outside the clip, which has `num_samples`.
        """

    def forward(self, ctx: AudioContext, x: Array) -> Lazy:
        """One layer, of a tower that has any."""
        raise NotImplementedError

    @abstractmethod
    def project(self, ctx: AudioContext, x: Array) -> Lazy:
        """To soft tokens."""

    def stacks(self, config: AudioConfig) -> dict[str, Stack]:
        return tower_stacks(self.outer_weights(config), self.layer_weights(config), config.num_layers)
