import threading
import time
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from deployments.ray_adapter import replica_deployment
from deployments.ray_adapter.frames import to_frames
from deployments.ray_adapter.serve_link import _read_message
from deployments.replica.engine_thread import EngineThread
from deployments.settings import ModelSettings
from gemma_engine.errors import ModelError
from gemma_engine.types import Request
from tests.fake_engine import FakeEngine, until


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
def thread(engine):
    thread = EngineThread(lambda: engine, on_failure=print, coalesce_s=3600)
    yield thread
    thread.stop()


def summary(events):
    return [(event.request_id, event.tokens, event.finish_reason) for event in events]


async def test_first_tokens_and_endings_go_at_once_and_the_rest_is_coalesced(thread):
    batch = [Request("a", (2, 7), 3, logprobs=0), Request("b", (2, 8), 5)]
    async with aclosing(thread.stream("s", batch)) as stream:
        messages = [await anext(stream) for _ in range(4)]
    assert [summary(message) for message in messages] == [
        [],
        [("a", [7], None), ("b", [8], None)],
        [("a", [7, 7], "length"), ("b", [8, 8], None)],
        [("b", [8, 8], "length")],
    ]
    assert [logprob.value for logprob in messages[2][0].logprobs] == [-3 / 8, -4 / 8]


async def test_each_stream_gets_its_own_events_and_closing_one_aborts_only_its_own(engine, thread):
    engine.steps_left = 0
    async with aclosing(thread.stream("stays", [Request("a", (2, 7), 1)])) as stays:
        await anext(stays)
        async with aclosing(thread.stream("goes", [Request("b", (2, 8), 1)])) as goes:
            await anext(goes)
        await thread.submit("goes", [Request("late", (2, 9), 1)])
        await until(lambda: engine.aborted)
        engine.steps_left = 1
        assert summary(await anext(stays)) == [("a", [7], "length")]
    assert engine.aborted == ["b"]
    assert [request.id for request in engine.requests] == ["a", "b"]


async def test_a_request_that_the_engine_refuses_comes_back_as_data(thread):
    async with aclosing(
        thread.stream("s", [Request("bad", (9999,), 1), Request("good", (2, 7), 1)])
    ) as stream:
        _, [bad], [good] = [await anext(stream) for _ in range(3)]
    assert bad.finish_reason == "error" and "outside the vocabulary" in bad.error
    assert good.tokens == [7]


async def test_the_engine_runs_on_while_the_loop_is_blocked(engine, thread):
    async with aclosing(thread.stream("s", [Request("a", (2, 7), 200)])) as stream:
        await anext(stream)
        deadline = time.monotonic() + 20
        while not (engine.requests and not engine.running):
            assert time.monotonic() < deadline
            time.sleep(0.001)


async def test_an_idle_engine_is_not_stepped(engine, thread):
    engine.steps_left = 1000
    await thread.wait_until_loaded()
    await until(lambda: thread._waiting_for_work)
    assert engine.steps_left == 1000


async def test_a_failure_to_load_is_raised_to_the_caller():
    def load():
        raise ModelError("no such model")

    with pytest.raises(ModelError, match="no such model"):
        await EngineThread(load, on_failure=print).wait_until_loaded()


async def test_a_large_message_crosses_in_frames(monkeypatch):
    monkeypatch.setattr("deployments.ray_adapter.frames.FRAME_BYTES", 64)
    monkeypatch.setattr(replica_deployment.internals, "listen_on_node_address", lambda: None)
    monkeypatch.setattr(replica_deployment.internals, "recall", lambda _: {})
    monkeypatch.setattr(replica_deployment, "forward_logs", lambda _: None)
    me = SimpleNamespace(app_name="fake", replica_id=SimpleNamespace(unique_id="0"))
    monkeypatch.setattr(replica_deployment.serve, "get_replica_context", lambda: me)
    shell = replica_deployment.Replica.__new__(replica_deployment.Replica)
    await shell.__init__(ModelSettings(model="fake", threads=10**6), lambda _: FakeEngine())
    request = Request("a", (2, 7) * 50, 0, logprobs=1, prompt_logprobs=True)
    first, *others = to_frames([request])
    async with aclosing(shell.stream("replica", "s", first)) as frames:
        assert await _read_message(frames) == [] and others
        for frame in others:
            await shell.submit("replica", "s", frame)
        [event] = await _read_message(frames)
    assert [logprob.value for logprob in event.prompt_logprobs] == [
        -position / 8 for position in range(1, 100)
    ]


async def test_a_long_step_is_a_stall_only_if_nothing_is_computed_and_the_stream_stays_alive(
    engine, thread, monkeypatch
):
    monkeypatch.setattr("deployments.replica.engine_thread.HEARTBEAT_S", 0.01)
    await thread.wait_until_loaded()
    await until(lambda: thread.stalled_for(0) == thread.stalled_for(1000) == 0)  # idle

    stepping, released = threading.Event(), threading.Event()
    engine.step = lambda: (stepping.set(), released.wait(20), [])[-1]
    async with aclosing(thread.stream("s", [Request("a", (2, 7), 1)])) as stream:
        await anext(stream)
        await until(stepping.is_set)
        for now in (2000, 3000):
            engine.progress += 1
            assert thread.stalled_for(now) == 0
        assert thread.stalled_for(3025) == 25
        assert await anext(stream) == []
    released.set()
