"""The two ways in which a caller's input can be wrong, and what the log may say of any other fault.

Messages name the cause and the remedy.
"""

import traceback


class ModelError(Exception):
    """A model cannot be found, read or run on this machine."""


class DownloadError(ModelError):
    """A hub has not refused a model, yet it did not arrive. Another try may work."""


class RequestError(ValueError):
    """One request cannot be served; the others are unaffected."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextError(RequestError):
    """A prompt is too long. It has at least `tokens`, and may have `most`.

    The message starts with OpenAI's words, by which clients know that they should shorten their history.
    """

    def __init__(self, context: int, reason: str, param: str, tokens: int, most: int | None = None) -> None:
        message = f"This model's maximum context length is {context} tokens, but {reason}"
        super().__init__(message, param, "context_length_exceeded")
        self.tokens = tokens
        self.most = context if most is None else most


def trace_without_message(error: Exception) -> str:
    """Its type and where it happened, for the log. Its message may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{type(error).__name__}\n{frames}"
