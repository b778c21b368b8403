"""A token and its logprob, as a chat reports them."""

from typing import Any

from gemma_engine.text import Tokenizer
from gemma_engine.types import Logprob


def chat_logprob(tokenizer: Tokenizer, token: int, logprob: Logprob) -> dict[str, Any]:
    def entry(token: int, value: float) -> dict[str, Any]:
        return {
            "token": spell(tokenizer, token),
            "logprob": value,
            "bytes": list(tokenizer.token_bytes(token)),
        }

    return entry(token, logprob.value) | {"top_logprobs": [entry(*other) for other in logprob.top]}


def spell(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
