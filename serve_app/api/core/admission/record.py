"""What became of one request, for its line in the log and for its key's metrics. It holds no text."""

import time
from dataclasses import dataclass, field
from functools import cached_property

from prometheus_client import Counter

from deployments.router.metrics import KeyMeter


@dataclass
class Record:
    request_id: str
    meter: KeyMeter
    key_name: str = ""
    model: str = ""  # as the request names it
    base_model: str = ""  # as the metrics do
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    queued_at: float | None = None
    first_token_at: float | None = None
    refusal: str | None = None
    arrived_at: float = field(default_factory=time.monotonic)

    def count_prompt(self, tokens: int, cached: int) -> None:
        self.first_token_at = self.first_token_at or time.monotonic()
        self.prompt_tokens += tokens
        self.cached_tokens += cached
        self.meter.prompt_tokens.labels(self.key_name, self.base_model).inc(tokens)
        self.meter.cached_tokens.labels(self.key_name, self.base_model).inc(cached)

    def count_reply(self, tokens: int) -> None:
        self.completion_tokens += tokens
        self._generation_tokens.inc(tokens)

    def refuse(self, reason: str) -> None:
        """Only the first reason counts."""
        if self.refusal is None:
            self.refusal = reason
            self.meter.refusals.labels(self.key_name, self.base_model, reason).inc()

    def fields(self) -> dict[str, object]:
        fields = {
            "key": self.key_name or None,
            "model": self.model or None,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "prepared_s": self._seconds_until(self.queued_at),
            "first_token_s": self._seconds_until(self.first_token_at),
            "error": self.refusal,
        }
        return {name: value for name, value in fields.items() if value is not None}

    @cached_property
    def _generation_tokens(self) -> Counter:
        """Looked up once, since it is wanted for every message of a stream."""
        return self.meter.generation_tokens.labels(self.key_name, self.base_model)

    def _seconds_until(self, moment: float | None) -> float | None:
        return None if moment is None else round(moment - self.arrived_at, 3)
