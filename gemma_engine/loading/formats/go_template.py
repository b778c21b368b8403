"""Ollama's TEMPLATE is in Go's language, which is not run here. So it is compared with the one that is."""

import re
from contextlib import suppress

from gemma_engine.errors import RequestError
from gemma_engine.text import ChatOptions, Message, Tokenizer

_ACTION = re.compile(r"\{\{.*?\}\}", re.DOTALL)
_SAID = "(said)"


def difference(template: str, tokenizer: Tokenizer) -> str | None:
    """How it would prompt the model otherwise than the tokenizer's format does, if it would."""
    if not (theirs := _words(_ACTION.sub(" ", template), tokenizer)):
        return None  # Ollama too then uses a format that is built in
    question = [Message("user", _SAID)]
    start_of_reply = _render(question, tokenizer).rpartition(_SAID)[2]
    if thoughts := tokenizer.thoughts:
        start_of_reply = start_of_reply.partition(thoughts.open)[0]
    if lacking := [word for word in _words(start_of_reply, tokenizer) if word not in template]:
        return f"lacks {lacking[0]!r}"
    if ".Tools" in template or ".Messages" in template:
        return None  # it has text for cases that a plain chat does not show
    chat = [Message("system", _SAID), *question, Message("assistant", _SAID), *question]
    ours = _render(question, tokenizer) + _render(chat, tokenizer)
    added = [word for word in theirs if word not in ours and word not in ("system", "user")]
    return f"adds {added[0]!r}" if added else None


def _render(messages: list[Message], tokenizer: Tokenizer) -> str:
    with suppress(RequestError):
        return tokenizer.render_chat(messages, ChatOptions())
    return ""


def _words(text: str, tokenizer: Tokenizer) -> list[str]:
    """A special token is a word of its own."""
    spelt = b""
    for token in tokenizer.encode(text):
        gap = b" " if token in tokenizer.special_tokens else b""
        spelt += gap + tokenizer.token_bytes(token) + gap
    return spelt.decode(errors="replace").split()
