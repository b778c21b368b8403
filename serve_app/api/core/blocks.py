"""One choice as a list of blocks that open, grow and close, as Responses and Messages tell a reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from serve_app.api.core.events import CallArguments, CallStart, End, Progress, Text, Thinking
from serve_app.api.core.generating import SERVER_SENT, server_sent

Payload = dict[str, Any]


@dataclass
class Block:
    kind: Literal["thinking", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""  # of the tool
    text: str = ""  # so far; for a call, the JSON of its arguments
    is_cut: bool = False  # the reply ran out of tokens inside it


class BlockTranslator(ABC):
    """A protocol's subclass gives the events for each change, and the reply as a whole."""

    stream_type = SERVER_SENT

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._end: End | None = None

    def whole(self, progress: Progress) -> Payload:
        list(self._read(progress))
        # A client would run half a call. In a stream it has been sent already.
        self._blocks = [block for block in self._blocks if not (block.kind == "call" and block.is_cut)]
        return self._reply(progress)

    def stream(self, progress: Progress) -> bytes:
        return self._send(self._read(progress))

    def _send(self, events: Iterable[Payload]) -> bytes:
        return b"".join(server_sent(event, event["type"]) for event in events)

    def _read(self, progress: Progress) -> Iterator[Payload]:
        for event in progress.events.get(0, ()):
            match event:
                case CallStart():
                    yield from self._open(Block("call", len(self._blocks), event.id, event.name))
                case Text() | Thinking() | CallArguments():
                    kind: Literal["thinking", "text"] = "text" if isinstance(event, Text) else "thinking"
                    if not isinstance(event, CallArguments) and not (
                        self._blocks and self._blocks[-1].kind == kind
                    ):
                        yield from self._open(Block(kind, len(self._blocks)))
                    self._blocks[-1].text += event.text
                    yield from self._grown(self._blocks[-1], event.text)
                case End():
                    self._end = event
                    for last in self._blocks[-1:]:
                        last.is_cut = (
                            event.cut_call is not None if last.kind == "call" else event.reason == "length"
                        )
                        yield from self._closed(last)
                    yield from self._ended(progress)

    def _open(self, block: Block) -> Iterator[Payload]:
        if self._blocks:
            yield from self._closed(self._blocks[-1])
        self._blocks.append(block)
        yield from self._opened(block)

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Payload]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Iterator[Payload]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Payload]: ...

    @abstractmethod
    def _ended(self, progress: Progress) -> Iterator[Payload]: ...

    @abstractmethod
    def _reply(self, progress: Progress) -> Payload: ...
