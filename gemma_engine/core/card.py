"""What a loaded model tells its callers, and which requests it can run. Can be pickled, and needs no JAX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gemma_engine.errors import ContextError, RequestError
from gemma_engine.lens.card import LensCard
from gemma_engine.text import Tokenizer
from gemma_engine.types import Defaults, Embedder, ImageSpan, Request, TowerConfig, WeightType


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
    adapter: str | None = None  # whose card this is
    adapters: Mapping[str, "ModelCard"] = field(default_factory=dict, hash=False)  # in the base's card
    embedder: Embedder | None = None  # for a model that gives vectors, and nothing else
    only_decides: bool = False  # it was trained for decisions, on a prompt of its own
    tower: TowerConfig | None = None
    no_images: str = "it has no vision tower"  # why, if there is none

    @property
    def fingerprints(self) -> dict[str | None, str]:
        return {card.adapter: card.fingerprint for card in (self, *self.adapters.values())}

    def of(self, adapter: str | None) -> "ModelCard":
        if adapter is None:
            return self
        if adapter not in self.adapters:
            raise RequestError(f"the model has no adapter {adapter!r}", "model", "model_not_found")
        return self.adapters[adapter]

    def check_prompt(self, prompt: tuple[int, ...], max_tokens: int, param: str = "prompt") -> None:
        """Raise `RequestError` unless this prompt, and a reply of that length, can be run."""
        if not prompt:
            raise RequestError(f"the {param} has no tokens", param)
        if max_tokens < 0:
            raise RequestError(f"max_tokens must be 0 or more, not {max_tokens}", "max_tokens")
        if len(prompt) + max_tokens > self.context:
            raise ContextError(
                f"the context holds {self.context} tokens, but the request needs "
                f"{len(prompt) + max_tokens}: {len(prompt)} for the prompt and {max_tokens} for the reply",
                param,
                len(prompt),
                self.context - max_tokens,
            )
        self.check_tokens(prompt, param)

    def check_tokens(self, tokens: Sequence[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"token id {token} is outside the vocabulary (0 to {self.vocab_size - 1})", param
                )

    def check_task(self, embeds: bool) -> None:
        if embeds and not self.embedder:
            raise RequestError(
                "this model writes text, and gives no embeddings: choose an embedding model",
                "model",
                "wrong_task",
            )
        if self.embedder and not embeds:
            raise RequestError(
                "this is an embedding model, which writes no text: use /v1/embeddings", "model", "wrong_task"
            )

    def check(self, request: Request) -> None:
        """Raise `RequestError` unless this model can run the request."""
        self.check_task(request.embeds)
        if self.only_decides and not (request.question and not request.question.tokens):
            message = "this model only answers questions with options: use /v1/decisions or /v1/systemone"
            raise RequestError(message, "model", "wrong_task")
        self.check_prompt(request.prompt + request.generated, request.max_tokens - len(request.generated))
        self.check_tokens([token for token, _ in request.logit_bias], "logit_bias")
        self.check_tokens(sorted(request.stop_tokens), "stop_token_ids")
        if request.guidance:
            self.check_prompt(request.guidance.negative_prompt, request.max_tokens, "negative_prompt")
            self._check_images(request.guidance.images, len(request.guidance.negative_prompt))
        self._check_images(request.images, len(request.prompt))
        if request.images and request.question:
            raise RequestError("a decision cannot be asked about an image", "images")
        if request.question and request.question.tokens:
            self.check_tokens(request.question.tokens, "question")
        elif request.question:
            self._check_question(request.question.options, len(request.prompt))
        self._check_lens(request)
        if request.grammar and not self.stop_tokens:
            raise RequestError("this model has no stop token, so it cannot end a structured reply")
        for name in ("ignore_eos", "min_tokens"):
            if request.grammar and getattr(request, name):
                raise RequestError(f"{name} cannot be combined with structured output or tools", name)

    def _check_question(self, options: int, tokens: int) -> None:
        if not 2 <= options <= len(self.codes):
            raise RequestError(f"a question takes 2 to {len(self.codes)} options here, not {options}")
        if self.question_context and tokens > self.question_context:
            message = f"the decision head reads {self.question_context} tokens, but the prompt has {tokens}"
            raise RequestError(message, code="context_length_exceeded")

    def require_tower(self, param: str) -> TowerConfig:
        if not self.tower:
            raise RequestError(f"this model takes no images: {self.no_images}", param, "images_unsupported")
        return self.tower

    def _check_images(self, images: Sequence[ImageSpan], prompt_tokens: int) -> None:
        end = 0
        for image in images:
            tower, (width, height), tokens = (
                self.require_tower("images"),
                image.size,
                image.stop - image.start,
            )
            side = tower.patch * tower.cell
            if not end <= image.start < image.stop < prompt_tokens:
                raise RequestError("the images must be in order, apart, and before the prompt's last token")
            is_cells = width % side == height % side == 0 and width * height == tokens * side**2
            fits = tokens <= tower.most_tokens and 0 < max(image.size) <= tower.positions * tower.patch
            if not (is_cells and fits and len(image.pixels) == 3 * width * height):
                raise RequestError(f"the tower makes no {tokens} tokens of {width} x {height} pixels")
            end = image.stop

    def require_lens(self, param: str) -> LensCard:
        if not self.lens:
            message = f"the operator has switched introspection off for this model: leave out {param}"
            raise RequestError(message, param, "introspection_disabled")
        return self.lens

    def _check_lens(self, request: Request) -> None:
        if watch := request.watch:
            self.require_lens("lens").check_watch(watch)
            self.check_tokens([token for forms in watch.pinned for token in forms], "lens")
            # Such an image is one step, and each watched layer of each position costs as much as a token.
            end = request.images[-1].stop if request.images else 0
            if self.tower and self.tower.two_way != "none" and watch.first_position < end:
                raise RequestError(
                    f"the lens can watch this model only after its images, from position {end}", "lens"
                )
        if request.workspace_off:
            self.require_lens("workspace_off").check_workspace(request.workspace_off)
            if (
                request.guidance
                or request.question
                or (request.images and self.tower and self.tower.two_way != "none")
            ):
                message = (
                    "workspace_off cannot be combined with guidance, a decision, or images in this model"
                )
                raise RequestError(message, "workspace_off")
        if interventions := request.interventions:
            self.require_lens("interventions").check_interventions(interventions)
            self.check_tokens([token for each in interventions for token in each.tokens], "interventions")
