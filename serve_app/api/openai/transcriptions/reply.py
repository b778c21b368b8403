"""The texts of a recording's pieces, as one transcript."""

import html
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from serve_app.api.core.errors import ApiError
from serve_app.api.core.events import End, Progress, Text, Usage
from serve_app.api.core.generating import SERVER_SENT, server_sent
from serve_app.api.openai.errors import error_body
from serve_app.api.openai.transcriptions.schemas import TranscriptionForm
from serve_app.media.recordings import Piece


class _Segment(NamedTuple):
    start: float
    end: float
    text: str
    is_cut_off: bool


class TranscriptTranslator:
    stream_type = SERVER_SENT

    def __init__(self, form: TranscriptionForm, pieces: Sequence[Piece], seconds: float) -> None:
        self._form = form
        self._pieces = pieces
        self._seconds = seconds
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._segments: dict[int, _Segment] = {}  # of the pieces that have ended
        self._num_sent = 0
        self._has_sent_text = False

    def whole(self, progress: Progress) -> dict[str, Any] | str:
        self._read(progress)
        segments = self._spoken()
        match self._form.response_format:
            case "text":
                return " ".join(each.text for each in segments) + "\n"
            case "srt":
                return "".join(f"{number}\n{_cue(each, ',')}" for number, each in enumerate(segments, 1))
            case "vtt":
                escaped = (each._replace(text=html.escape(each.text, quote=False)) for each in segments)
                return "WEBVTT\n\n" + "".join(_cue(each, ".") for each in escaped)
            case "json":
                return self._summary(progress)
        return self._summary(progress) | {
            "task": "transcribe",
            "language": (self._form.language_name or "unknown").lower(),
            "duration": self._seconds,
            "segments": [
                {"id": number, "start": each.start, "end": each.end, "text": each.text}
                for number, each in enumerate(segments)
            ],
        }

    def start(self, usage: Usage) -> bytes:
        return self.keep_alive()

    def keep_alive(self) -> bytes:
        return b": transcribing\n\n"

    def reading(self, index: int, field: dict[str, Any]) -> bytes:
        return b""

    def stream(self, progress: Progress) -> bytes:
        """A piece is sent once it, and all before it, have ended."""
        self._read(progress)
        events = []
        while segment := self._segments.get(self._num_sent):
            self._num_sent += 1
            if segment.text:
                delta = f" {segment.text}" if self._has_sent_text else segment.text
                events.append({"type": "transcript.text.delta", "delta": delta})
                self._has_sent_text = True
        if progress.is_last:
            events.append({"type": "transcript.text.done"} | self._summary(progress))
        return b"".join(map(server_sent, events))

    def stream_error(self, error: ApiError) -> bytes:
        return server_sent(error_body(error))

    def _read(self, progress: Progress) -> None:
        for index, events in progress.events.items():
            for event in events:
                if isinstance(event, Text):
                    self._texts[index].append(event.text)
                elif isinstance(event, End):
                    self._end(index, is_cut_off=event.reason == "length")

    def _end(self, index: int, is_cut_off: bool) -> None:
        """Whoever reads only the text must see that some is missing."""
        piece = self._pieces[index]
        words = "".join(self._texts.pop(index, ())).split()
        if is_cut_off:
            words.append(f"[cut off before {_clock(piece.end_s, '.')[:8]}]")
        self._segments[index] = _Segment(piece.start_s, piece.end_s, " ".join(words), is_cut_off)

    def _spoken(self) -> list[_Segment]:
        return [segment for _, segment in sorted(self._segments.items()) if segment.text]

    def _summary(self, progress: Progress) -> dict[str, Any]:
        segments = self._spoken()
        usage = progress.usage
        return {
            "text": " ".join(each.text for each in segments),
            "usage": {
                "type": "tokens",
                "input_tokens": usage.prompt_tokens,
                "output_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "finish_reason": "length" if any(each.is_cut_off for each in segments) else "stop",
            "system_fingerprint": progress.fingerprint,
        }


def _cue(segment: _Segment, decimal_mark: str) -> str:
    return (
        f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}\n{segment.text}\n\n"
    )


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
