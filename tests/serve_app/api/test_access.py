"""Keys, CORS, and what reaches the log."""

import openai
import pytest

from tests.fake_engine import TOKENIZER, fake_dispatcher
from tests.serve_app.api.client import serving

BODY = {"prompt": "a", "max_tokens": 1}


@pytest.fixture
async def guarded(engine, monkeypatch):
    monkeypatch.setenv("KEYS", "first\nsecond")
    async with (
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher, api_key_env="KEYS", cors_origins=["http://page.test"]) as api,
    ):
        yield api


async def test_every_route_but_health_needs_a_key(guarded):
    async with guarded.http.get("/openapi.json", headers={"authorization": "bearer second"}) as response:
        paths = (await response.json())["paths"]
    assert len(paths) > 8
    for path, methods in (paths | {"/openapi.json": ["get"], "/health/../metrics": ["get"]}).items():
        for header in (
            {},
            {"authorization": "Bearer firs"},
            {"authorization": "Basic first"},
            {"authorization": "\xe9"},
        ):
            async with guarded.http.request(*methods, path, headers=header) as response:
                assert response.status == (200 if path == "/health" else 401), path
    with pytest.raises(openai.AuthenticationError):
        await guarded.openai.models.list()


async def test_the_prefix_cache_is_scoped_by_key_and_salt(guarded, engine):
    for key, salt in [("first", ""), ("first", ""), ("second", ""), ("first", "x"), ("second", "x")]:
        client = guarded.openai.with_options(api_key=key)
        await client.completions.create(model="fake", **BODY, extra_body={"cache_salt": salt})
    scopes = [request.cache_scope for request in engine.requests]
    assert scopes[0] == scopes[1]
    assert len(set(scopes)) == 4


async def test_cors_admits_the_configured_origins(guarded):
    async def allowed(service, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        async with service.http.options("/v1/completions", headers=headers) as response:
            return response.headers.get("access-control-allow-origin")

    assert await allowed(guarded, "http://page.test") == "http://page.test"
    assert await allowed(guarded, "http://other.test") is None


async def test_without_cors_origins_no_page_is_let_in(api):
    async with api.http.post(
        "/v1/completions", json=BODY, headers={"origin": "http://page.test"}
    ) as response:
        assert "access-control-allow-origin" not in response.headers


async def test_a_bug_is_logged_without_its_message(api, caplog, monkeypatch):
    monkeypatch.setattr(TOKENIZER, "encode_prompt", lambda prompt, _: {}[prompt])
    status, reply = await api.post("/v1/completions", {"prompt": "private words"})
    assert (status, reply["error"]["type"]) == (500, "server_error")
    assert "KeyError" in caplog.text
    assert "private words" not in caplog.text
