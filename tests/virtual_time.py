"""An event loop with one thread, whose clock jumps to the next timer, so that every run is the same."""

import asyncio
import functools
import inspect
import selectors
from concurrent.futures import Executor, Future

from deployments.replica.engine_thread import EngineThread

TURN_S = 0.001


class InlineExecutor(Executor):
    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        ready = super().select(0)  # what was sent over loopback has arrived by now
        if not ready:
            assert timeout is not None, "everything waits, and no timer is set"
            self.now += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_JumpingSelector())

    def time(self):
        return self._selector.now

    def run_in_executor(self, executor, function, *arguments):
        return super().run_in_executor(InlineExecutor(), function, *arguments)


class EngineTask(EngineThread):
    """The engine's thread as a task of the loop, which takes one turn each `TURN_S`."""

    def _start(self, load):
        self._engine = load()
        self._loaded.set_result(None)
        self._task = asyncio.create_task(self._take_turns())

    async def _take_turns(self):
        while True:
            await asyncio.sleep(TURN_S)
            has_work = self._engine.busy or not self._commands.empty()
            try:
                if has_work and not self._turn():
                    return
            except Exception as error:
                self._on_failure(error)
                raise


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(test(*arguments, **fixtures))

    del run.__wrapped__  # or pytest would take it for a coroutine
    run.__signature__ = inspect.signature(test)
    return run
