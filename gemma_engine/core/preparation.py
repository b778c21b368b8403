"""Replies that take long to make are made on other threads, so that no step waits for them."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from gemma_engine.core.replies import Reply
from gemma_engine.core.turns import Turns
from gemma_engine.types import Request

IDLE_WAIT_S = 0.01  # short, since new requests are taken only between steps


def is_slow_to_prepare(request: Request) -> bool:
    return bool(request.grammar) or _has_edits(request)


class _Threads:
    """A thread that is free takes the oldest request of the owner whose turn it is."""

    def __init__(self, count: int, make_reply: Callable[[Request], Reply]) -> None:
        self._executor = ThreadPoolExecutor(count)
        self._make_reply = make_reply
        self._waiting: dict[Future[Reply], Request] = {}
        self._turns = Turns()
        self._lock = threading.Lock()

    def submit(self, request: Request) -> Future[Reply]:
        future: Future[Reply] = Future()
        future.add_done_callback(self._forget)
        with self._lock:
            self._waiting[future] = request
        self._executor.submit(self._make_next)
        return future

    def _forget(self, future: Future[Reply]) -> None:
        with self._lock:
            self._waiting.pop(future, None)

    def _make_next(self) -> None:
        with self._lock:
            if not self._waiting:  # one was cancelled
                return
            future = min(self._waiting, key=lambda each: self._turns.had(self._waiting[each].owner))
            request = self._waiting.pop(future)
            self._turns.charge(request.owner, 1)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._make_reply(request))
            except Exception as error:
                future.set_exception(error)


class Preparer:
    def __init__(self, make_reply: Callable[[Request], Reply]) -> None:
        self.pending: dict[str, Future[Reply]] = {}  # both by request id
        self.requests: dict[str, Request] = {}
        # Apart, so that no grammar queues behind a large model's edits, which take seconds.
        self._grammar_threads = _Threads(2, make_reply)
        self._edit_thread = _Threads(1, make_reply)

    def start(self, request: Request) -> None:
        threads = self._edit_thread if _has_edits(request) else self._grammar_threads
        self.pending[request.id] = threads.submit(request)
        self.requests[request.id] = request

    def cancel(self, request_id: str) -> None:
        if future := self.pending.pop(request_id, None):
            future.cancel()
            del self.requests[request_id]

    def take_ready(self, is_idle: bool) -> dict[str, Future[Reply]]:
        """By request id. If the caller has nothing else to do, this waits a moment, or that would spin."""
        if is_idle and self.pending:
            wait(self.pending.values(), timeout=IDLE_WAIT_S, return_when=FIRST_COMPLETED)
        ready = [id for id, future in self.pending.items() if future.done()]
        for id in ready:
            del self.requests[id]
        return {id: self.pending.pop(id) for id in ready}


def _has_edits(request: Request) -> bool:
    return bool(request.interventions or request.workspace_off)
