"""Seeing what a service is doing, and cancelling a request."""

import asyncio
import json

import pytest

from serve_app.cli import main
from tests.fake_engine import FakeEngine, fake_dispatcher, until
from tests.serve_app.api.client import serving
from tests.simulated_service import generation, simulated_service
from tests.virtual_time import in_virtual_time

SECRET = "zebra"
BODY = {"prompt": SECRET, "max_tokens": 200}


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys").write_text("k1 name=alice\nk2 name=ops admin=True\n")
    return path


async def command(capsys, api, *arguments):
    code = await asyncio.to_thread(main, [*arguments, "--url", api.url])
    return code, "".join(capsys.readouterr())


async def test_ps_shows_models_and_requests_but_no_text_and_cancel_ends_one(keys, capsys):
    engine = FakeEngine()
    engine.steps_left = 3
    async with (
        fake_dispatcher(engine, max_batch=1) as (dispatcher, _),
        serving(dispatcher, api_key_file=keys) as api,
    ):
        stream = asyncio.create_task(api.events("/v1/completions", BODY, "k1"))
        await until(
            lambda: any(len(job.generated) == 3 for job in dispatcher.replicas.ready[0].jobs.values())
        )
        queued = asyncio.create_task(api.post("/v1/completions", BODY, "k1"))
        await until(lambda: dispatcher.batcher)

        _, table = await command(capsys, api, "ps", "--api-key", "k2")
        _, model, _, _, first, second = map(str.split, table.splitlines())
        assert model[:3] == ["fake", "serving", "0"]
        assert first[1:8] == ["alice", "fake", "generating", "6", "of", "6", "3"]
        assert second[1:8] == ["alice", "fake", "queued", "0", "of", "6", "0"]
        _, text = await command(capsys, api, "ps", "--json", "--api-key", "k2")
        assert json.loads(text)["models"][0]["replicas"][0]["running"] == 1
        assert SECRET not in table + text

        code, said = await command(capsys, api, "cancel", second[0], "gone", first[0], "--api-key", "k2")
        assert (code, said.count("Cancelled"), "no request 'gone'" in said) == (1, 2, True)
        status, refusal = await queued
        assert (status, refusal["error"]["code"]) == (410, "request_cancelled")
        assert (await stream)[-1]["error"]["code"] == "request_cancelled"
        await until(lambda: not engine.busy)
        assert "No request is under way" in (await command(capsys, api, "ps", "--api-key", "k2"))[1]


async def test_only_an_admins_key_may_see_or_cancel(keys, capsys):
    async with (
        fake_dispatcher(FakeEngine()) as (dispatcher, _),
        serving(dispatcher, api_key_file=keys) as api,
    ):
        for arguments in (["ps"], ["cancel", "any"]):
            for key, cause in (("k1", "only an operator"), ("wrong", "missing or wrong")):
                code, said = await command(capsys, api, *arguments, "--api-key", key)
                assert code == 1 and cause in said
    assert "no service answers" in (await command(capsys, api, "ps"))[1]


@pytest.mark.parametrize(
    ("headers", "status"),
    [({}, 200), ({"x-forwarded-for": "10.0.0.1"}, 403), ({"origin": "http://a.test"}, 403)],
)
async def test_with_no_keys_only_its_own_machine_may_even_if_the_service_is_open_to_all(headers, status):
    async with (
        fake_dispatcher(FakeEngine()) as (dispatcher, _),
        serving(dispatcher, no_auth=True, cors_origins=["*"]) as api,
        api.http.get("/v1/models", headers=headers) as models,
        api.http.get("/admin/status", headers=headers) as response,
    ):
        assert (models.status, response.status) == (200, status)


@in_virtual_time
async def test_one_router_sees_and_cancels_anothers_requests_before_they_are_queued():
    async def stalled_upload():
        yield b"{"
        await asyncio.sleep(1000)

    async with simulated_service(generation("m", on_demand=True), routers=2, load_s=100) as service:
        ours, theirs = service.apis
        stream = asyncio.create_task(theirs.events("/v1/completions", BODY))
        await asyncio.sleep(11)
        upload = asyncio.ensure_future(theirs.http.post("/v1/completions", data=stalled_upload()))
        await asyncio.sleep(1)
        requests = (await ours.get("/admin/status"))[1]["requests"]
        assert [request["phase"] for request in requests] == ["loading", "uploading"]
        for request in requests:
            async with ours.http.delete(f"/admin/requests/{request['id']}") as response:
                assert response.status == 200
        assert (await stream)[-1]["error"]["code"] == "request_cancelled"
        async with await upload as response:
            assert response.status == 410
        assert service.fleets[1].roster.routed["m"].demand.requests == 0
