"""A service's log, on standard output."""

import json
import logging
import os
from contextlib import suppress
from datetime import datetime
from typing import Any

from deployments.logs import as_entry

FORMATS = ("text", "json")
_STANDARD_OUTPUT = 1


class LogOutput(logging.Handler):
    """Of the service's entries, and as a handler of this process's own."""

    def __init__(self, format: str) -> None:
        super().__init__()
        self.is_json = format == "json"

    def emit(self, record: logging.LogRecord) -> None:
        self.write(as_entry(record, "command"))

    def write(self, entry: dict[str, Any]) -> None:
        """Past Python's buffer, whose lock would keep this process from exiting if nothing read it."""
        data = f"{json.dumps(entry) if self.is_json else _as_text(entry)}\n".encode(errors="backslashreplace")
        with suppress(OSError):  # the service outlives a reader that has gone, or a full disk
            while data:
                data = data[os.write(_STANDARD_OUTPUT, data) :]


def _as_text(entry: dict[str, Any]) -> str:
    lost = f" ({entry['lost_lines']} lines before this one were lost)" if "lost_lines" in entry else ""
    time = datetime.fromisoformat(entry["time"]).astimezone()
    return f"{time:%F %T} {entry['level']} {entry['source']}: {entry['message']}{lost}"
