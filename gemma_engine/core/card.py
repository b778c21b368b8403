"""What a loaded model tells its callers. Can be pickled, and needs no JAX."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gemma_engine.cache.layout import CacheLayout
from gemma_engine.errors import RequestError
from gemma_engine.lens.card import LensCard
from gemma_engine.text import Tokenizer
from gemma_engine.types import AudioConfig, Defaults, Embedder, Task, TowerConfig, WeightType


@dataclass(frozen=True)
class ModelCard:
    """All that a caller must know of a loaded model to build requests and read replies."""

    tokenizer: Tokenizer
    vocab_size: int
    context: int  # prompt plus reply; one sequence of this length always fits the cache
    defaults: Defaults
    stop_tokens: frozenset[int]
    precision: WeightType
    kernels: str  # the instruction set in use, or "reference"
    fingerprint: str
    codes: tuple[str, ...] = ()  # what a question's options are called, in order
    question_context: int | None = None  # where a trained decision head reads less than `context`
    lens: LensCard | None = None  # None where introspection is switched off
    adapter: str | None = None  # whose card this is: a digest of its contents, whatever it is called
    adapters: Mapping[str, "ModelCard"] = field(default_factory=dict, hash=False)  # the base's, by name
    embedder: Embedder | None = None  # for a model that gives vectors, and nothing else
    only_decides: bool = False  # it was trained for decisions, on a prompt of its own
    tower: TowerConfig | None = None
    no_images: str = "it has no vision tower"  # why, if there is none
    audio_tower: AudioConfig | None = None
    no_audio: str = "it has no audio tower"
    cache: CacheLayout | None = None  # replicas of one fingerprint may differ in these two
    longest_chunk: int = 1
    family: str = ""  # these three only describe it
    num_parameters: int = 0
    weight_bytes: int = 0

    @property
    def task(self) -> Task:
        return self.embedder.task if self.embedder else "text"

    @property
    def with_adapters(self) -> list["ModelCard"]:
        return [self, *self.adapters.values()]

    @property
    def fingerprints(self) -> dict[str | None, str]:
        return {name: card.fingerprint for name, card in ((None, self), *self.adapters.items())}

    def find(self, adapter: str | None) -> "ModelCard | None":
        """By its name, or by its digest."""
        if adapter is None:
            return self
        by_digest = (card for card in self.adapters.values() if card.adapter == adapter)
        return self.adapters.get(adapter) or next(by_digest, None)

    def of(self, adapter: str | None) -> "ModelCard":
        if not (card := self.find(adapter)):
            raise RequestError(f"the model has no adapter {adapter!r}", "model", "model_not_found")
        return card

    def holds(self, prompt_lengths: Collection[int], reply_length: int) -> bool:
        """Whether all the sequences of one request fit in the cache, each with a reply of that length."""
        if len(prompt_lengths) == 1 or not self.cache:
            return True
        return self.cache.holds([length + reply_length for length in prompt_lengths], self.longest_chunk)

    def require_tower(self, param: str) -> TowerConfig:
        if not self.tower:
            raise RequestError(f"this model takes no images: {self.no_images}", param, "images_unsupported")
        return self.tower

    def require_audio_tower(self, param: str) -> AudioConfig:
        if not self.audio_tower:
            raise RequestError(f"this model takes no audio: {self.no_audio}", param, "audio_unsupported")
        return self.audio_tower

    def require_lens(self, param: str) -> LensCard:
        if not self.lens:
            message = f"the operator has switched introspection off for this model: leave out {param}"
            raise RequestError(message, param, "introspection_disabled")
        return self.lens
