"""Replies that take long to make are made on other threads, so that no step waits for them."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from gemma_engine.core.replies import Reply
from gemma_engine.types import Request

IDLE_WAIT_S = 0.01  # short, since new requests are taken only between steps


def is_slow_to_prepare(request: Request) -> bool:
    return bool(request.grammar) or _has_edits(request)


class Preparer:
    def __init__(self, make_reply: Callable[[Request], Reply]) -> None:
        self.pending: dict[str, Future[Reply]] = {}  # by request id
        self._make_reply = make_reply
        # Apart, so that no grammar queues behind a large model's edits, which take seconds.
        self._grammar_threads = ThreadPoolExecutor(2)
        self._edit_thread = ThreadPoolExecutor(1)

    def start(self, request: Request) -> None:
        threads = self._edit_thread if _has_edits(request) else self._grammar_threads
        self.pending[request.id] = threads.submit(self._make_reply, request)

    def cancel(self, request_id: str) -> None:
        if future := self.pending.pop(request_id, None):
            future.cancel()

    def take_ready(self, is_idle: bool) -> list[Reply]:
        """If the caller has nothing else to do, this waits a moment, so that it does not spin."""
        if is_idle and self.pending:
            wait(self.pending.values(), timeout=IDLE_WAIT_S, return_when=FIRST_COMPLETED)
        ready = [id for id, future in self.pending.items() if future.done()]
        return [self.pending.pop(id).result() for id in ready]


def _has_edits(request: Request) -> bool:
    return bool(request.interventions or request.workspace_off)
