"""From a row to the request that answers it."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from serve_app.batch.contents import Part
from serve_app.batch.errors import RowError
from serve_app.batch.files import File, identity_of, named_files
from serve_app.batch.row import ID_COLUMNS, Row, as_text, column_name
from serve_app.media.documents import PageDetail

ROUTES = CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
DECISIONS = "/v1/decisions"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
_ASKS_TO_SAMPLE = ("temperature", "top_p", "top_k", "min_p")

# {name} or {{name}}. Other braces, such as those of an example in JSON, are text.
_PLACEHOLDER = re.compile(r"\{(\{ *)?(\w[\w .-]*)(?(1)\})\}")


def custom_id(row: Row, number: int) -> str:
    given = (row.cells.get(name) for name in ID_COLUMNS)
    return next((as_text(value) for value in given if value not in (None, "")), f"row-{number}")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def files_digest(files: Sequence[File]) -> str:
    return digest(list(map(identity_of, files)))


@dataclass(frozen=True)
class Recipe:
    template: str = "{prompt}"
    system: str | None = None
    schema: dict[str, Any] | None = None
    max_tokens: int | None = None
    raises_limits: bool = False  # `max_tokens` also replaces a request's own, if that is lower
    file_columns: tuple[str, ...] = ()
    folder: Path = Path()  # from which they name files
    detail: PageDetail = "auto"
    encoding: str | None = None  # of files of text
    sampling: dict[str, Any] = field(default_factory=dict)  # by the API's names
    choices: tuple[str, ...] = ()  # one of which is the answer, with nothing generated
    extracts_greedily: bool = True  # under a schema, unless the flags or the row say how to sample

    @property
    def columns(self) -> frozenset[str]:
        return self._text_columns.union(self.file_columns)

    @property
    def _text_columns(self) -> frozenset[str]:
        return frozenset(column_name(match[2]) for match in _PLACEHOLDER.finditer(self.template))

    @property
    def asks_nothing(self) -> bool:
        """Then a file is only embedded, or transcribed."""
        return not (self.template.strip() or self.system or self.choices) and self.schema is None

    def files_of(self, row: Row) -> list[File]:
        if row.fault:
            raise RowError(row.fault)
        files = [file for name in self.file_columns for file in named_files(row.cells.get(name), self.folder)]
        if files and self._is_own_request(row):
            raise RowError("--file adds nothing to a row that is a request: put the file in its body")
        if self.file_columns and not files and not self._is_own_request(row):
            raise RowError(f"the row has nothing under {', '.join(self.file_columns)}")
        return [row.path] if row.path else files

    def request(
        self, row: Row, name: str, usual_route: str, parts: Sequence[Part] = ()
    ) -> tuple[str, dict[str, Any]]:
        """The route and the body, but for the model. `name` is the row's custom id."""
        if row.fault:
            raise RowError(row.fault)
        if self.choices:
            return DECISIONS, self.decision(self._text(row, parts))
        if self._is_own_request(row):
            route, body = _own_request(row)
        elif usual_route == CHAT:
            route = CHAT
            body = {"messages": [{"role": "user", "content": self._content(row, parts)}]}
        else:
            route = usual_route
            body = {"input" if usual_route == EMBEDDINGS else "prompt": self._text(row, parts)}
        return route, {"seed": _seed(name)} | self.complete(body)

    def transcription(self, recording: Path, name: str) -> dict[str, Any]:
        """The job's settings are for its answers, so they apply only if the transcript is the answer."""
        body = {"file": recording, "service_tier": "flex"}
        return {"seed": _seed(name)} | self.complete(body) if self.asks_nothing else body

    def decision(self, text: str) -> dict[str, Any]:
        """It is asked in both orders, since models favour the first option."""
        question = {
            "type": "choice",
            "instructions": self.system or "Which option fits best?",
            "choices": [{"value": each} for each in self.choices],
        }
        return {"input": text, "questions": [question], "average_orders": True, "service_tier": "flex"}

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """Add the job's settings where the body has none of its own."""
        body = self.sampling | body | {"service_tier": "flex"}
        messages = body.get("messages")
        if self.system and isinstance(messages, list):
            if not any(isinstance(m, dict) and m.get("role") in ("system", "developer") for m in messages):
                body["messages"] = [{"role": "system", "content": self.system}, *messages]
        elif self.system and isinstance(body.get("prompt"), str):
            body["prompt"] = f"{self.system}\n\n{body['prompt']}"
        if self.schema is not None:
            described = {"name": "reply", "schema": self.schema, "strict": True}
            body.setdefault("response_format", {"type": "json_schema", "json_schema": described})
            if self.extracts_greedily and body.keys().isdisjoint(_ASKS_TO_SAMPLE):
                body["temperature"] = 0
        if self.max_tokens:
            key = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
            own = body.setdefault(key, self.max_tokens)
            if self.raises_limits and isinstance(own, int):
                body[key] = max(own, self.max_tokens)
        return body

    def _is_own_request(self, row: Row) -> bool:
        return isinstance(row.cells.get("body"), dict) and "body" not in self.columns

    def _content(self, row: Row, parts: Sequence[Part]) -> str | list[dict[str, Any]]:
        if all(isinstance(part, str) for part in parts):
            return self._text(row, parts)
        whole = [*parts, self._prompt(row)]
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in whole]

    def _text(self, row: Row, parts: Sequence[Part]) -> str:
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts):
            raise RowError(
                "a picture can go only to a model that chats, without --choices", "images_unsupported"
            )
        return "\n\n".join(filter(None, [*texts, self._prompt(row)]))

    def _prompt(self, row: Row) -> str:
        if missing := sorted(self._text_columns - row.cells.keys()):
            found = ", ".join(repr(name[:40]) for name in list(row.cells)[:40]) or "nothing"
            raise RowError(f"the row has no {missing[0]!r}, but {found}: name those in --template")
        texts = {name: as_text(row.cells[name]) for name in self._text_columns}
        has_files = self.file_columns or row.path
        if not has_files and not any(text.strip() for text in texts.values()):
            raise RowError(f"the row has nothing under {', '.join(sorted(texts))}")
        return _PLACEHOLDER.sub(lambda match: texts[column_name(match[2])], self.template)


def _seed(name: str) -> int:
    return int(digest(name)[:12], 16)


def _own_request(row: Row) -> tuple[str, dict[str, Any]]:
    """A row of OpenAI's batch format."""
    body = {
        key: value
        for key, value in row.cells["body"].items()
        if value is not None and key not in ("stream", "stream_options")
    }
    route = row.cells.get("url") or _route_of(body)
    if route not in ROUTES:
        raise RowError(f"url must be {CHAT}, {COMPLETIONS} or {EMBEDDINGS}")
    return route, body


def _route_of(body: dict[str, Any]) -> str:
    if "messages" in body:
        return CHAT
    return EMBEDDINGS if "input" in body else COMPLETIONS


def unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """People save a schema inside the wrappers that OpenAI's APIs want."""
    for key in ("response_format", "format", "json_schema", "schema"):
        if isinstance(schema.get(key), dict) and "properties" not in schema:
            schema = schema[key]
    return schema
