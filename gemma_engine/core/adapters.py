"""A base's adapters as the engine holds them. They can be changed while it runs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from gemma_engine.core.card import ModelCard
from gemma_engine.execution.programs import move_to_device
from gemma_engine.kernels.layout import PackedLoras
from gemma_engine.loading import Checkpoint
from gemma_engine.loading.packing.loras import PackedAdapter, join_adapters, pack_adapter
from gemma_engine.types import BASE_MODEL

Describe = Callable[[Checkpoint, str], ModelCard]  # given the digest of its LoRAs


@dataclass(frozen=True)
class Adapters:
    """A change makes another of these, so a reply can keep the one that it began with."""

    base: Checkpoint
    describe: Describe
    card: ModelCard  # the base's, which has the others
    loras: Mapping[str, PackedLoras] = field(default_factory=dict)
    # By digest. Those that have left stay in it, so that a number never comes to mean other contents.
    numbers: Mapping[str | None, int] = field(default_factory=lambda: {None: BASE_MODEL})

    @classmethod
    def of(cls, base: Checkpoint, describe: Describe, adapters: Mapping[str, Checkpoint]) -> Self:
        own = pack_adapter(base)  # a model may itself be an adapter
        return cls(base, describe, describe(base, own.digest))._with((), adapters, {BASE_MODEL: own})

    @property
    def fingerprints(self) -> dict[int, str]:
        """By number."""
        return {self.numbers[card.adapter]: card.fingerprint for card in self.card.with_adapters}

    def changed(self, kept: Collection[str], added: Mapping[str, Checkpoint]) -> Self:
        return self._with(kept, added, {})

    def _with(
        self, kept: Collection[str], added: Mapping[str, Checkpoint], packed: dict[int, PackedAdapter]
    ) -> Self:
        cards = {name: self.card.adapters[name] for name in kept}
        numbers = dict(self.numbers)
        kept_numbers = {BASE_MODEL, *(numbers[card.adapter] for card in cards.values())}
        for name, checkpoint in added.items():
            adapter = pack_adapter(checkpoint)
            cards[name] = self.describe(checkpoint, adapter.digest)
            number = numbers.setdefault(cards[name].adapter, len(numbers))
            if number not in kept_numbers:  # else it is another name for one that is here
                packed[number] = adapter
        loras = join_adapters(self.base.architecture, packed, self.loras, kept_numbers)
        packed.clear()
        return replace(
            self, card=replace(self.card, adapters=cards), loras=move_to_device(loras), numbers=numbers
        )
