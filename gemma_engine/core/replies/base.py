"""What every kind of reply does in a step. A reply changes nothing but itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from gemma_engine.core.loaded_model import LoadedModel
from gemma_engine.core.sequence import Sequence, Surcharge
from gemma_engine.core.spans import EncodedSpans, SpanInputs
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.lens.tap import Tap
from gemma_engine.sampling import Scores
from gemma_engine.types import WHOLE_PROMPT, Chunk, Clip, PromptProgress, Request, SequenceId, TokenEvent


class Reply(ABC):
    def __init__(self, request: Request, model: LoadedModel) -> None:
        self.request = request
        self.last_hidden: np.ndarray | None = None  # the head's input from which its last token was drawn
        self._model = model
        self._own = SequenceId(request.id)
        # An earlier attempt has sent all that it read before its last token.
        self._unsent_from = len(request.prompt) + len(request.generated) - 1 if request.generated else 0
        self._edits = model.editor.edits(request.interventions) if model.editor else []
        self.taps: dict[SequenceId, Tap] = {}
        if request.watch or request.interventions:
            self.taps[self._own] = Tap(request.watch, self._edits, self._unsent_from)
        self._event = TokenEvent(request.id)
        self._num_cached_tokens: int | None = None
        self._num_given_tokens = len(request.prompt) + len(request.generated)
        self._began_at: float | None = None

    @property
    def most_drafts(self) -> int:
        return 0

    @abstractmethod
    def sequences(self, soft_tokens: EncodedSpans) -> tuple[Sequence, ...]:
        """For the scheduler, which computes the first of them first."""

    def take_states(self, chunk: Chunk, hidden: np.ndarray) -> range:
        """The head's inputs at the chunk's `outputs`. Gives the positions that it will then `read`."""
        return chunk.outputs

    @abstractmethod
    def logits_for(self, chunk: Chunk, position: int) -> LogitsRequest:
        """What the head is to work out at one of those positions."""

    @abstractmethod
    def read(self, chunk: Chunk, position: int, scores: Scores) -> None:
        """Take the scores that follow `position`. A sequence's positions come in order."""

    def end_step(self, chunks: list[Chunk]) -> TokenEvent | None:
        """Call after reading all its `chunks`. The rest of an event gathers until a token can go with it."""
        if self._num_cached_tokens is None:  # a first chunk starts where the prefix cache left off
            self._num_cached_tokens = next(
                (each.start for each in chunks if each.sequence == self._own), None
            )
        event = self._event
        if not (event.tokens or event.finish_reason):
            return None
        event.cached_tokens = min(self._num_cached_tokens or 0, len(self.request.prompt))
        if tap := self.taps.get(self._own):
            event.columns = tap.take_columns()
        self._event = TokenEvent(event.request_id)
        return event

    def progress_after(self, chunk: Chunk, began_at: float, ended_at: float) -> PromptProgress | None:
        """Call after `end_step`, with the times of that step. None unless the chunk was of its prompt."""
        total = self._num_given_tokens
        if chunk.start >= total or chunk.sequence != self._own:
            return None
        if self._began_at is None:
            self._began_at = began_at
        cached = self._num_cached_tokens or 0
        return PromptProgress(
            self.request.id, total, cached, min(chunk.end, total), ended_at - self._began_at
        )

    @property
    def _scope(self) -> bytes | None:
        """An edited sequence's keys and values are not those that its tokens name, so it shares none."""
        return None if self.request.interventions else self.request.prefix_scope

    def _sequence(
        self,
        id: SequenceId,
        tokens: Iterable[int],
        output_from: int,
        spans: SpanInputs,
        scope: bytes | None,
        edited_layers: int = 0,
    ) -> Sequence:
        """Editing a layer at one position costs as much as a token does, and so does watching one."""
        surcharge = Surcharge(per_position=edited_layers)
        tap = self.taps.get(id)
        if tap and tap.watch:
            surcharge = surcharge._replace(per_output=len(tap.watch.layers), outputs_from=tap.next_position)
            output_from = min(output_from, tap.next_position)
        is_two_way = self._model.runner.config.longest_block > 0
        of_images = (span for span, medium in spans.media.items() if not isinstance(medium, Clip))
        return Sequence(
            id,
            tokens,
            output_from,
            scope=scope,
            surcharge=surcharge,
            blocks=tuple(range(span.start, span.stop) for span in of_images if is_two_way),
            adapter=self._model.adapters.numbers[self.request.adapter],
            spans=spans if spans.media else None,
            tap=tap,
        )

    def _prompt_only(
        self,
        output_from: int,
        soft_tokens: EncodedSpans,
        is_one_block: bool,
        second_text_at: int = WHOLE_PROMPT,
    ) -> Sequence:
        """If all of a prompt sees all the rest, no page of it could serve another."""
        request = self.request
        if not is_one_block:
            spans = SpanInputs(request.spans, request, soft_tokens)
            return self._sequence(self._own, request.prompt, output_from, spans, self._scope)
        return Sequence(
            self._own,
            request.prompt,
            output_from,
            scope=None,
            blocks=(range(len(request.prompt)),),
            adapter=self._model.adapters.numbers[request.adapter],
            second_text_at=second_text_at,
        )

    def _check_finite(self, position: int, scores: Scores) -> bool:
        if not scores.is_finite:
            self._fail(f"the model's logits at position {position} are not finite: something overflowed")
        return scores.is_finite

    def _fail(self, reason: str) -> None:
        self._event.finish_reason = "error"
        self._event.error = reason
