"""Downloads. The real Hugging Face client talks to an in-process hub, and Kaggle's download is replaced."""

import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import requests
from huggingface_hub import constants

from deployments.revisions import with_revisions
from deployments.settings import ModelSettings
from gemma_engine import Engine
from gemma_engine.errors import DownloadError, ModelError
from gemma_engine.loading import fetch, open_adapters, open_checkpoint, packed_bytes
from gemma_engine.loading.hubs import hf_hub, hf_resuming, remote
from tests.conversions import write_converted
from tests.gemma_engine.loading.hubs.mock_hub import COMMIT, contents
from tests.gemma_engine.loading.writers import write_hf

GOOGLE, CONVERSION = "google/gemma-3-1b-it", "ggml-org/gemma-3-1b-it-GGUF"
HANDLE = "google/gemma-3/flax/gemma3-1b-it"


@pytest.fixture
def hf_files(tmp_path):
    return contents(write_hf(tmp_path / "made", shards=2)) | {"tokenizer.json": b"{}"}


def test_local_paths_and_random_models(tmp_path, monkeypatch, hub):
    (tmp_path / "owner" / "name").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert fetch("owner/name") == fetch("~/owner/name") == str(tmp_path / "owner" / "name")
    assert fetch("random:4b") == "random:4b"
    assert not hub.requests


@pytest.mark.parametrize(
    "model",
    [
        "",
        "2b",
        "m.gguf",
        "./a/b",
        "../a",
        "/no/such",
        "~/no-such",
        "a/m.gguf",
        "a/b/c",
        "a/b/c/d",
        "models/typo",
    ],
)
def test_a_mistyped_path_goes_to_no_hub(tmp_path, hub, kaggle, model):
    (tmp_path / "models").mkdir()
    with pytest.raises(ModelError, match=r"does not exist|no file or folder"):
        fetch(model)
    assert not hub.requests + kaggle.requests


def test_an_id_that_a_local_folder_shadows(tmp_path, hub, hf_files):
    (tmp_path / "a").mkdir()
    hub.repos["a/b"] = hf_files
    with pytest.raises(ModelError, match="write hf://a/b"):
        fetch("a/b")
    assert "models--a--b" in fetch("hf://a/b")


def test_only_the_needed_files_are_fetched_and_only_once(hub, hf_files):
    spare = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "m-Q8_0.gguf"]
    hub.repos["a/b"] = hf_files | dict.fromkeys(spare, b"spare")
    folder = fetch("a/b")
    assert sorted(hub.downloads) == sorted(hf_files)
    assert open_checkpoint(folder).config.family == "gemma3"
    hub.requests.clear()
    assert fetch("a/b") == folder
    assert not hub.requests


def test_the_settings_that_another_program_left_out_are_fetched(hub, hf_files):
    settings = {
        name: name.encode() for name in ("chat_template.jinja", "modules.json", "1_Pooling/config.json")
    }
    hub.repos["a/embedder"] = hf_files | settings
    for name in hf_files:
        huggingface_hub.hf_hub_download("a/embedder", name)
    hub.downloads.clear()
    folder = fetch("a/embedder")
    assert sorted(hub.downloads) == sorted(settings)
    assert all(Path(folder, name).exists() for name in settings)


def test_an_interrupted_download_is_completed(hub, hf_files):
    hub.repos["a/b"], hub.broken = hf_files, {"model-00002-of-00002.safetensors"}
    with pytest.raises(ModelError, match="HTTP 400"):
        fetch("a/b")
    hub.broken.clear()
    open_checkpoint(fetch("a/b"))
    assert sorted(hub.downloads) == sorted(hf_files)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, hf_files):
    hub.repos["a/b"] = hf_files | {"config.json": json.dumps({"model_type": "gpt2"}).encode()}
    with pytest.raises(ModelError, match="architecture 'gpt2'"):
        fetch("a/b")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("a/b", ["m-Q8_0.gguf"]),
        ("a/b:q4_k", ["m-Q4_K.gguf"]),
        ("a/b:F16", ["m-f16.gguf"]),
        ("a/b/m-Q4_K_M.gguf", ["m-Q4_K_M.gguf"]),
        ("a/b:BF16", ["big/m-BF16-00001-of-00002.gguf", "big/m-BF16-00002-of-00002.gguf"]),
    ],
)
def test_gguf_repositories(hub, gguf_files, model, files):
    hub.repos["a/b"] = gguf_files
    path = fetch(model)
    assert path.endswith(files[0])
    assert hub.downloads == ["mmproj-Q8_0.gguf", *files]
    hub.online = False
    assert fetch(model) == path


def test_another_cached_quantisation_serves_only_when_the_hub_is_away(hub, gguf_files, caplog):
    hub.repos["a/b"] = gguf_files
    cached = fetch("a/b:Q4_K_M")
    hub.online = False
    assert fetch("a/b") == cached
    assert "/m-Q4_K_M.gguf from the cache" in caplog.text
    with pytest.raises(ModelError, match="no route to host"):
        fetch("a/b:Q8_0")
    hub.online = True
    assert fetch("a/b").endswith("m-Q8_0.gguf")


@pytest.mark.parametrize(
    ("model", "message", "count"),
    [
        ("a/gated", "accept its terms at https://huggingface.co/a/gated and set HF_TOKEN", 2),
        ("a/absent", "neither a local path nor a model", 1),
        ("a/gguf:Q2_K", "Name one of .*m-Q4_K.gguf", 1),
        ("a/gguf/other.gguf", "Name one of", 1),
        ("a/pickled", "no safetensors model", 1),
    ],
)
def test_refusals_are_explained_and_not_retried(hub, hf_files, gguf_files, model, message, count):
    hub.repos = {"a/gated": hf_files, "a/gguf": gguf_files, "a/pickled": {"pytorch_model.bin": b""}}
    hub.gated = {"a/gated"}
    with pytest.raises(ModelError, match=message):
        fetch(model)
    assert len(hub.requests) == count


def test_no_network(hub, monkeypatch):
    hub.online = False
    with pytest.raises(ModelError, match=r"no route to host.*Check the network"):
        fetch("a/b")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        fetch("a/b")
    assert len(hub.requests) == 1


def test_kaggle_handles_are_fetched_once(kaggle):
    assert fetch(HANDLE) == fetch(HANDLE) == fetch(f"{HANDLE}/2")
    assert fetch(f"{HANDLE}/1").endswith("/1")
    assert fetch(HANDLE).endswith("/2")
    assert kaggle.requests == [f"{HANDLE}/2", f"{HANDLE}/1"]


def kaggle_error(status):
    error = requests.HTTPError("refused")
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (kaggle_error(403), "terms.*KAGGLE_API_TOKEN"),
        (kaggle_error(404), "Check the spelling"),
        (ConnectionError("no route to host"), "no route to host.*Check the network"),
    ],
)
def test_kaggle_refusals(kaggle, error, message):
    kaggle.error = error
    with pytest.raises(ModelError, match=message):
        fetch(HANDLE)
    assert not kaggle.requests


@pytest.mark.parametrize(
    ("token", "gated", "credentials", "origin"),
    [
        ("token", False, "key", "models--google"),
        ("token", True, "key", HANDLE),
        (None, False, "key", HANDLE),
        ("token", True, None, "models--ggml-org"),
        (None, False, None, "models--ggml-org"),
    ],
)
def test_a_size_comes_from_the_first_source_that_is_open(
    hub, kaggle, monkeypatch, hf_files, gguf_files, token, gated, credentials, origin
):
    hub.repos, hub.gated = {GOOGLE: hf_files, CONVERSION: gguf_files}, {GOOGLE} if gated else set()
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: token)
    kaggle.credentials = credentials
    path = fetch("1B")
    assert origin in path
    hub.online, kaggle.error = False, ConnectionError()
    assert fetch("1b") == path


def test_a_size_that_cannot_be_had(hub, kaggle):
    hub.online, kaggle.credentials, kaggle.error = False, "key", kaggle_error(403)
    with pytest.raises(
        ModelError,
        match=r"(?s)Gemma 3 270m.*HF_TOKEN.*Kaggle refuses.*flax/gemma-3-270m-it.*no route to host",
    ):
        fetch("270m")


@pytest.mark.parametrize(
    ("model", "is_online", "status", "may_heal"),
    [
        ("nobody/nothing", True, 0, False),
        ("nobody/nothing", False, 0, True),
        ("google/gemma-3/flax/gemma3-1b-it", True, 403, False),
        ("google/gemma-3/flax/gemma3-1b-it", True, 503, True),
        ("270m", True, 0, False),
        ("270m", False, 0, True),
    ],
)
def test_a_refusal_is_told_from_a_fault_that_may_heal(hub, kaggle, model, is_online, status, may_heal):
    hub.online, kaggle.error = is_online, kaggle_error(status)
    with pytest.raises(ModelError) as failure:
        fetch(model)
    assert isinstance(failure.value, DownloadError) == may_heal


@pytest.mark.parametrize(("fault", "downloads", "ranges"), [("cut", 1, 1), (503, 2, 0)])
def test_a_download_that_fails_once_goes_on(hub, hf_files, monkeypatch, fault, downloads, ranges):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    last = "model-00002-of-00002.safetensors"
    hub.repos["a/b"], hub.faults = hf_files, {last: fault}
    assert contents(Path(fetch("a/b"))) == hf_files
    assert (len(hub.downloads), len(hub.ranges)) == (len(hf_files) - 1 + downloads, ranges)


@pytest.mark.parametrize("model", ["a/b", "a/gguf:BF16", HANDLE])
def test_disk_is_checked_before_the_weights_are_fetched(
    hub, kaggle, hf_files, gguf_files, monkeypatch, model
):
    hub.repos = {"a/b": hf_files, "a/gguf": gguf_files}
    monkeypatch.setattr(remote, "LONG_DOWNLOAD_BYTES", 0)
    monkeypatch.setattr(remote, "disk_usage", lambda path: SimpleNamespace(free=999))
    with pytest.raises(ModelError, match="Too little disk"):
        fetch(model)
    assert all(name.endswith(".json") for name in hub.downloads + kaggle.requests)


@pytest.mark.parametrize("model", ["a/b", "a/gguf:BF16", "a/gemma-4"])
def test_memory_is_checked_before_the_weights_are_fetched(
    hub, hf_files, gguf_files, tiny_model, tmp_path, monkeypatch, model
):
    gemma_4 = write_converted("gemma-e2b-like", tiny_model("gemma-e2b-like"), tmp_path / "m.gguf")
    hub.repos = {"a/b": hf_files, "a/gguf": gguf_files, "a/gemma-4": {"m.gguf": gemma_4.read_bytes()}}
    monkeypatch.setattr(remote, "LONG_DOWNLOAD_BYTES", 0)
    monkeypatch.setattr(hf_hub, "_HEADER_BYTES", 40_000)
    monkeypatch.setattr("gemma_engine.loading.memory_plan.available_memory", lambda: 1 << 20)
    with pytest.raises(ModelError, match="Too little memory"):
        Engine.load(model)
    assert all(name.endswith(".json") for name in hub.downloads)
    outlines = []
    whole = open_checkpoint(fetch(model, outlines.append))
    assert [packed_bytes(each, "auto") for each in outlines] == [packed_bytes(whole, "auto")]


def test_every_replica_loads_what_the_head_resolved(hub, kaggle, hf_files, gguf_files, monkeypatch):
    hub.repos = {GOOGLE: hf_files, CONVERSION: gguf_files, "a/b": hf_files}
    settings = ModelSettings(
        model="1b", draft_model="a/b", adapters={"x": HANDLE, "y": f"no/such@{COMMIT}", "z": "/here"}
    )
    pinned = with_revisions(settings)
    assert (pinned.model, pinned.served_name) == (f"hf://{CONVERSION}@{COMMIT}/m-Q8_0.gguf", "gemma-3-1b-it")
    assert pinned.adapters == {"x": f"{HANDLE}/2", "y": f"no/such@{COMMIT}", "z": "/here"}
    with pytest.raises(ModelError, match=r"cannot tell which files no/such means.*OWNER/NAME@COMMIT"):
        with_revisions(ModelSettings(model="no/such"))
    assert all(name.endswith(".json") for name in hub.downloads)

    # A worker that has an account, and starts after a new commit.
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: "token")
    assert fetch(pinned.model).endswith(f"{COMMIT}/m-Q8_0.gguf")
    hub.main, hub.older, hub.repos["a/b"] = (
        "b" * 40,
        {COMMIT: hf_files},
        hf_files | {"tokenizer.json": b"{ }"},
    )
    assert contents(Path(fetch(pinned.draft_model))) == hf_files
    hub.online = False
    assert fetch(pinned.model) == fetch(CONVERSION)


def test_a_whole_model_beside_an_adapter_is_refused_until_one_is_chosen(
    hub, tiny_model, tiny_adapter, monkeypatch
):
    base = contents(tiny_model("llama3"))
    hub.repos = {"a/base": base, "a/both": base | contents(tiny_adapter("llama"))}
    choices = r"both a whole model and an adapter.*without adapter_config\.json.*--adapter NAME="
    monkeypatch.setattr(remote, "LONG_DOWNLOAD_BYTES", 0)
    with pytest.raises(ModelError, match=choices):
        fetch("a/both", lambda _: None)
    assert "model.safetensors" not in hub.downloads
    with pytest.raises(ModelError, match=choices):
        open_checkpoint(fetch("a/both"))
    assert len(open_adapters({"a": "a/both"}, open_checkpoint(fetch("a/base")))["a"].loras) == 3 * 7


def test_an_adapter_and_its_base_are_fetched_once(hub, tiny_model, tiny_adapter):
    adapter = contents(tiny_adapter("llama", base_model_name_or_path="a/base"))
    hub.repos = {
        "a/base": contents(tiny_model("llama3")),
        "a/lora": adapter | {"checkpoint-9/optimizer.pt": b""},
    }
    assert len(open_checkpoint(fetch("a/lora")).loras) == 3 * 7
    assert sorted(hub.downloads) == sorted([*adapter, *hub.repos["a/base"]])
    hub.requests.clear()
    assert len(open_adapters({"a": "a/lora"}, open_checkpoint(fetch("a/base")))["a"].loras) == 3 * 7
    assert not hub.requests


@pytest.fixture
def large_file(hub, gguf_files, monkeypatch):
    monkeypatch.setattr(hf_resuming, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    hub.repos["a/b"] = {"m.gguf": gguf_files["m-Q8_0.gguf"]}
    return gguf_files["m-Q8_0.gguf"]


def test_a_later_run_goes_on_where_a_download_stopped(hub, large_file):
    hub.faults = {"m.gguf": "ctrl-c"}
    with pytest.raises(KeyboardInterrupt):
        fetch("a/b")
    assert Path(fetch("a/b")).read_bytes() == large_file
    assert (hub.downloads, hub.ranges) == (["m.gguf"], [f"bytes={len(large_file) // 2048 * 1024}-"])


def test_a_damaged_start_is_not_kept(hub, large_file, tmp_path):
    hub.faults = {"m.gguf": "ctrl-c"}
    with pytest.raises(KeyboardInterrupt):
        fetch("a/b")
    [partial] = tmp_path.rglob("*.incomplete")
    partial.write_bytes(bytes(100))
    assert Path(fetch("a/b")).read_bytes() == large_file


def test_every_request_can_time_out(hub, large_file, monkeypatch):
    monkeypatch.setattr(remote, "LONG_DOWNLOAD_BYTES", 0)
    hub.faults = {"m.gguf": "stall"}
    assert Path(fetch("a/b", lambda outline: None)).read_bytes() == large_file
    assert len(hub.ranges) == 2  # the header, and what followed the stall
    assert all(hub.timeouts)
