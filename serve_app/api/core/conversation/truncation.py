"""Drops a conversation's oldest turns until its prompt fits, where the client has asked for that.

A prompt whose start has changed must be read again, which takes a CPU minutes. So the places at which a
conversation may be cut lie half a context apart, and are counted from its start: they stay where they are as
it grows. System messages stay, a call goes with its results, and what is left starts with a user's turn.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

from gemma_engine.chat_prompt import ChatPrompt, count_sound_tokens
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import ContextError
from gemma_engine.images.decoding import PictureError, read_header
from gemma_engine.images.limits import count_tokens
from gemma_engine.text.chat import MARKS
from gemma_engine.types import Sound
from serve_app.api.core.conversation.pictures import with_readable_pictures
from serve_app.api.core.conversation.turns import Conversation, Turn, with_results

REPLY_SHARE = 1 / 8  # of the context, which is kept free unless the request asks for fewer tokens
TURN_TOKENS = 2  # the fewest that a template puts around a turn


class FittedPrompt(NamedTuple):
    prompt: ChatPrompt
    dropped_turns: int


def fitted_prompt(
    card: ModelCard,
    conversation: Conversation,
    max_tokens: int | None,
    prompt_for: Callable[[Conversation], ChatPrompt],
) -> FittedPrompt:
    """If even its last turns are too long, they are refused as they would be without truncation."""
    if not conversation.truncates:
        return FittedPrompt(prompt_for(conversation), 0)
    room = card.context - max(1, min(max_tokens or card.context, int(card.context * REPLY_SHARE)))

    def if_it_fits(turns: Sequence[Turn]) -> ChatPrompt | None:
        with suppress(ContextError):
            prompt = prompt_for(replace(conversation, turns=turns))
            return prompt if len(prompt.tokens) <= room else None
        return None

    if prompt := if_it_fits(conversation.turns):
        return FittedPrompt(prompt, 0)
    history = _History(card, with_readable_pictures(card, conversation))
    *cuts, last_cut = history.cuts()
    for cut in cuts[1:]:
        if history.fewest_tokens(cut) <= room:
            turns, dropped = history.cut_at(cut)
            if prompt := if_it_fits(turns):
                return FittedPrompt(prompt, dropped)
    turns, dropped = history.cut_at(last_cut)
    return FittedPrompt(prompt_for(replace(conversation, turns=turns)), dropped)


class _History:
    """Its exchanges are its turns, each with any results. A cut is the number of the first that stays."""

    def __init__(self, card: ModelCard, conversation: Conversation) -> None:
        self._exchanges = with_results(conversation.turns)
        self._roles = [turn.role for turn, _ in self._exchanges]
        sizes = [sum(_size(card, each) for each in (turn, *results)) for turn, results in self._exchanges]
        droppable = (0 if role == "system" else size for role, size in zip(self._roles, sizes, strict=True))
        self._before = [0, *accumulate(droppable)]  # the tokens that each cut would drop
        self._total = sum(sizes)

        tools = conversation.toolset.tools if conversation.toolset else ()
        declared = sum(len(json.dumps(tool.declaration)) for tool in tools) // 4
        opening = sizes[0] if self._roles[0] == "system" else 0
        self._step = max((card.context - declared - opening) // 2, card.context // 8, 1)

    def cuts(self) -> list[int]:
        spoken = [number for number, role in enumerate(self._roles) if role != "system"]
        return sorted({0, *self._steps(spoken), *spoken[-1:]})

    def fewest_tokens(self, cut: int) -> int:
        return self._total - self._before[cut]

    def cut_at(self, cut: int) -> tuple[list[Turn], int]:
        """The turns that stay, and how many go. An agent's steps keep the user's turn that led to them."""
        users = (number for number in range(cut, -1, -1) if self._roles[number] == "user")
        question = next(users, None)
        turns: list[Turn] = []
        dropped = 0
        for number, (turn, results) in enumerate(self._exchanges):
            if number >= cut or number == question or turn.role == "system":
                turns += turn, *results
            else:
                dropped += 1 + len(results)
        return turns, dropped

    def _steps(self, spoken: Sequence[int]) -> Iterator[int]:
        """At each step, and at the user's next turn, in case the question that would stay is too long."""
        steps = 0
        awaits_user = False
        for number in spoken:
            is_step = self._before[number] // self._step > steps
            steps = self._before[number] // self._step
            is_user = self._roles[number] == "user"
            if is_step or (awaits_user and is_user):
                awaits_user = not is_user
                yield number


def _size(card: ModelCard, turn: Turn) -> int:
    """In tokens, near enough. Thinking is left out, as templates leave out all but the latest."""
    texts = chain([MARKS.sub("", turn.text)], (call.arguments for call in turn.calls))
    longest = card.context * card.tokenizer.max_token_bytes  # more than that cannot fit anyway
    tokens = TURN_TOKENS + sum(len(card.tokenizer.encode(text[:longest].strip())) for text in texts)
    for picture in turn.pictures:
        with suppress(PictureError):
            tokens += count_tokens(card.tower, picture, read_header(picture, "", "")) if card.tower else 0
    return tokens + sum(
        count_sound_tokens(card, each, "") for each in turn.attachments if isinstance(each, Sound)
    )
