"""Keys with names, models and limits, from a file that may change."""

import asyncio
import logging
import re
from contextlib import asynccontextmanager
from dataclasses import replace

import openai
import pytest

from deployments.router.accounts import Key
from deployments.settings import Settings
from serve_app.api.key_file import parse_keys
from serve_app.api.keyring import KEY_VARIABLE, Keyring
from tests.fake_engine import CARD, FakeEngine, fake_dispatcher, until
from tests.serve_app.api.client import serving
from tests.serve_app.api.test_faults import samples
from tests.virtual_time import in_virtual_time

COMPLETE = "/v1/completions"
BODY = {"prompt": "abc", "max_tokens": 6}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys"


@pytest.fixture
def log(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "serve_app")
    return caplog


@asynccontextmanager
async def serving_keys(engine, file, text):
    file.write_text(text)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher, api_key_file=file) as api:
        yield api


async def metrics(api, key):
    async with api.http.get("/metrics", headers={"x-api-key": key}) as response:
        return samples(await response.text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_as_people_save_it(file, monkeypatch, encoding):
    monkeypatch.setenv(KEY_VARIABLE, "third")
    lines = [
        "first \t",
        "",
        "# retired",
        'se#cond==\tname=équipe  models="a b, c" max_requests=2 tokens_per_minute=300  # Zoë\'s',
        "first",
    ]
    file.write_bytes("\r\n".join(lines).encode(encoding))
    keyring = Keyring(Settings(models=[{"model": "m"}], api_key_file=file))
    assert [keyring.find(secret)[1] for secret in ("first", "se#cond==", "third")] == [
        Key("line-1"),
        Key("équipe", frozenset({"a b", "c"}), 2, 300),
        Key("variable-1"),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("SECRET two", "only name=, models="),
        ("name=team SECRET", "must start with its key"),
        ("  max_requests=3", "must start with its key"),
        ("SECRET,name=team,max_requests=3", "spaces between"),
        ("SECRET nmae=team", "only name=, models="),
        ("SECRET name = team", "only name=, models="),
        ("SECRET name=", "1 to 64 letters"),
        ("SECRET name=a name=b", "twice"),
        ("SECRET models=a, b", "commas between them"),
        ('SECRET models="a', "closing quotation"),
        ("SECRET max_requests=0", "above 0"),
        ("SECRET tokens_per_minute=60,000", "digits alone"),
        ("SECRET name=first max_requests=1", "line 1 gives it others"),
        ("other max_requests=1", "earlier line"),
        ("SECRETé", "ASCII"),
    ],
)
def test_a_line_that_could_be_misread_is_named_but_not_quoted(line, words):
    with pytest.raises(ValueError, match=f"^keys, line 2: .*{words}") as failure:
        parse_keys(f"other name=first\n{line}", "keys", "line")
    assert "SECRET" not in str(failure.value)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"api_key_env": "UNSET_VARIABLE"}, "UNSET_VARIABLE holds no API key"),
        ({"api_key_file": "/no/such/file"}, "cannot read"),
        ({"api_key": "secret"}, "Extra inputs"),
    ],
)
def test_a_missing_key_never_leaves_the_service_open(fields, words):
    with pytest.raises(ValueError, match=words):
        Keyring(Settings(models=[{"model": "m"}], **fields))


@in_virtual_time
async def test_the_file_is_read_again_and_a_broken_one_changes_nothing(engine, file, log):
    async def after(text):
        file.unlink() if text is None else file.write_text(text)
        await asyncio.sleep(1.1)
        return {key for key in ("old", "new") if (await api.post(COMPLETE, BODY, key))[0] == 200}

    async with serving_keys(engine, file, "old") as api:
        assert await after("old") == {"old"}
        assert await after("new") == {"new"}
        for broken in ("old max_requests=few", None):
            assert await after(broken) == {"new"}
            assert (await metrics(api, "new"))["gemma:stale_key_files",] == 1
        assert await after("old\nnew") == {"old", "new"}
        assert (await metrics(api, "new"))["gemma:stale_key_files",] == 0
        assert await after("# old") == set()
        assert (await api.post(COMPLETE, BODY))[0] == 401
    assert log.text.count("The last good keys stay in use") == 2
    assert "line 1: max_requests must be" in log.text


async def test_a_key_sees_only_its_own_models(file):
    engine = FakeEngine(adapters={"tuned": replace(CARD, adapter="tuned")})
    async with serving_keys(engine, file, "all\nbase models=fake\nown models=tuned\nnone models=gone") as api:
        for key, names in {"all": ["fake", "tuned"], "base": ["fake"], "own": ["tuned"], "none": []}.items():
            assert [each.id async for each in api.openai.with_options(api_key=key).models.list()] == names
            for name in ("fake", "tuned"):
                for route in (COMPLETE, "/tokenize"):
                    status, _ = await api.post(route, BODY | {"model": name}, key)
                    assert status == (200 if name in names else 404)
            _, reply = await api.post(COMPLETE, BODY, key)
            assert reply.get("model") == (names[0] if names else None)


async def test_metrics_show_a_key_no_other_keys_use_and_only_its_own_models(engine, file):
    async def labels(key):
        return {label for _, *labels in await metrics(api, key) for label in labels} & names

    names = {"sales", "legal", "secret", "invalid_api_key"}
    file.write_text("s name=sales models=fake\nl name=legal\no name=ops admin=true")
    async with (
        fake_dispatcher(engine) as (ours, _),
        fake_dispatcher(FakeEngine(), name="secret") as (theirs, _),
        serving(ours, theirs, api_key_file=file) as api,
    ):
        for key, model in (("s", "fake"), ("l", "secret"), ("wrong", "fake")):
            await api.post(COMPLETE, BODY | {"model": model}, key)
        assert await labels("s") == {"sales", "invalid_api_key"}
        assert await labels("l") == names - {"sales"}
        assert await labels("o") == names
        assert (await metrics(api, "s"))["vllm:generation_tokens_total",] == 6


async def test_health_names_only_the_models_that_a_key_may_use(engine, file):
    async def health(key):
        async with api.http.get("/health", headers={"x-api-key": key}) as response:
            body = await response.json()
            return response.status, body["replicas"] if response.ok else body["error"]["message"]

    file.write_text("all\nsales models=fake")
    async with (
        fake_dispatcher(engine) as (ours, _),
        fake_dispatcher(FakeEngine(), name="secret") as (theirs, _),
        serving(ours, theirs, api_key_file=file) as api,
    ):
        assert await health("all") == (200, {"fake": 1, "secret": 1})
        assert await health("sales") == (200, {"fake": 1})
        assert await health("wrong") == await health("") == (200, {})

        theirs.replicas.remove("0")
        await until(lambda: not theirs.replicas.ready)
        assert await health("all") == (503, "no replica is ready for: secret")
        assert await health("sales") == await health("") == (503, "a model has no replica")


async def test_keys_of_one_name_share_a_limit_on_requests(engine, file):
    engine.steps_left = 0
    async with serving_keys(engine, file, "a name=team max_requests=2\nb name=team max_requests=2\nc") as api:
        held = asyncio.gather(*(api.ok(COMPLETE, BODY, key) for key in "abc"))
        await until(lambda: len(engine.running) == 3)
        with pytest.raises(openai.RateLimitError, match="'team' has its limit of 2 requests") as refusal:
            await api.openai.with_options(api_key="a").completions.create(model="fake", **BODY)
        assert refusal.value.response.headers["retry-after"] == "1"
        engine.steps_left = 100
        await held
        await api.ok(COMPLETE, BODY, "a")


async def test_a_burst_cannot_pass_the_limit_on_tokens_and_cached_ones_are_free(engine, file):
    body = {"prompt": "a" * 99, "max_tokens": 1}
    async with serving_keys(engine, file, "a tokens_per_minute=10\nb tokens_per_minute=10") as api:
        answers = await asyncio.gather(*(api.post(COMPLETE, body, "a") for _ in range(20)))
        assert sorted(status for status, _ in answers) == [200] + [429] * 19
        async with api.http.post(COMPLETE, json=body, headers={"x-api-key": "a"}) as response:
            assert 500 < int(response.headers["retry-after"]) <= 6 * 91 + 1

        engine.cached_tokens = 99
        for _ in range(4):
            await api.ok(COMPLETE, body, "b")


async def test_use_is_counted_and_logged_by_name_with_no_key_and_no_text(engine, file, log):
    engine.cached_tokens = 2
    async with serving_keys(engine, file, "SECRET name=team\nOTHER admin=true") as api:
        await api.events(COMPLETE, BODY | {"n": 2}, "SECRET")
        await api.post(COMPLETE, {"prompt": "abc" * 99}, "SECRET")
        await api.post(COMPLETE, BODY | {"model": "abc"}, "OTHER")
        await api.post(COMPLETE, BODY, "WRONG")
        found = await metrics(api, "OTHER")
    assert {name: value for name, value in found.items() if re.match("gemma:(key|refusals)", name[0])} == {
        ("gemma:key_prompt_tokens_total", "team"): 4,
        ("gemma:key_cached_tokens_total", "team"): 2,
        ("gemma:key_generation_tokens_total", "team"): 12,
        ("gemma:refusals_total", "context_length_exceeded", "team"): 1,
        ("gemma:refusals_total", "line-2", "model_not_found"): 1,
        ("gemma:refusals_total", "", "invalid_api_key"): 1,
    }
    lines = [re.sub(r"\d+\.\d{3}", "T", line.partition(": ")[2]) for line in log.messages]
    none = "prompt_tokens=0 cached_tokens=0 completion_tokens=0"
    assert lines == [
        f"{COMPLETE} 200 in T s, key=team model=fake prompt_tokens=4 cached_tokens=2 completion_tokens=12 "
        "prepared_s=T first_token_s=T",
        f"{COMPLETE} 400 in T s, key=team model=fake {none} error=context_length_exceeded",
        f"{COMPLETE} 404 in T s, key=line-2 {none} error=model_not_found",
        f"{COMPLETE} 401 in T s, {none} error=invalid_api_key",
    ]
