"""Downloads. The real Hugging Face client talks to an in-process hub, and Kaggle's download is replaced."""

import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import kagglehub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook
from kagglehub.cache import Cache
from kagglehub.exceptions import KaggleApiHTTPError
from kagglehub.handle import parse_model_handle

from gemma_engine.errors import DownloadError, ModelError
from gemma_engine.loading import fetch, open_checkpoint
from tests.gemma_engine.loading.writers import write_gguf, write_hf

COMMIT = "a" * 40
GOOGLE, CONVERSION = "google/gemma-3-1b-it", "ggml-org/gemma-3-1b-it-GGUF"
HANDLE = "google/gemma-3/flax/gemma3-1b-it"


class Hub:
    def __init__(self):
        self.repos, self.gated, self.broken = {}, set(), set()
        self.requests, self.downloads = [], []
        self.online = True

    def __call__(self, request):
        self.requests.append(request.url.path)
        if not self.online:
            raise httpx.ConnectError("no route to host")
        owner, name, *rest = request.url.path.removeprefix("/api/models").strip("/").split("/")
        repo, file = f"{owner}/{name}", "/".join(rest[2:])
        if repo not in self.repos:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if not file:
            siblings = [{"rfilename": name} for name in self.repos[repo]]
            return httpx.Response(200, json={"id": repo, "sha": COMMIT, "siblings": siblings})
        if repo in self.gated:
            return httpx.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if file in self.broken:
            return httpx.Response(400)
        data = self.repos[repo][file]
        if request.method == "GET":
            self.downloads.append(file)
        etag = hashlib.sha1(file.encode() + data).hexdigest()
        return httpx.Response(200, content=data, headers={"X-Repo-Commit": COMMIT, "ETag": etag})


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
    hooks = {"request": [hf_request_event_hook]}
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(hub), event_hooks=hooks)
    )
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.fixture(autouse=True)
def kaggle(tmp_path, monkeypatch):
    kaggle = SimpleNamespace(credentials=None, error=None, requests=[])

    def model_download(handle):
        kaggle.requests.append(handle)
        if kaggle.error:
            raise kaggle.error
        model = parse_model_handle(handle)
        model = model.with_version(model.version or 2)
        Path(Cache().get_path(model)).mkdir(parents=True)
        Cache().mark_as_complete(model)
        return Cache().get_path(model)

    monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path / "kaggle-cache"))
    monkeypatch.setattr(kagglehub, "model_download", model_download)
    monkeypatch.setattr(kagglehub.config, "get_kaggle_credentials", lambda: kaggle.credentials)
    return kaggle


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hf_files(tmp_path):
    return contents(write_hf(tmp_path / "made", shards=2)) | {"tokenizer.json": b"{}"}


@pytest.fixture
def gguf_files(tmp_path):
    data = write_gguf(tmp_path / "made.gguf").read_bytes()
    (tmp_path / "parts").mkdir()
    write_gguf(tmp_path / "parts" / "m-BF16.gguf", split_max_tensors=50)
    parts = {f"big/{name}": part for name, part in contents(tmp_path / "parts").items()}
    names = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-Q8_0.gguf", "m-f16.gguf", "mmproj-Q8_0.gguf"]
    return dict.fromkeys(names, data) | parts | {"config.json": b"{}"}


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
    assert hub.downloads == files
    hub.online = False
    assert fetch(model) == path


def test_another_cached_quantisation_serves_only_when_the_hub_is_away(hub, gguf_files, caplog):
    hub.repos["a/b"] = gguf_files
    cached = fetch("a/b:Q4_K_M")
    hub.online = False
    assert fetch("a/b") == cached
    assert "using m-Q4_K_M.gguf from the cache" in caplog.text
    with pytest.raises(ModelError, match="no route to host"):
        fetch("a/b:Q8_0")
    hub.online = True
    assert fetch("a/b").endswith("m-Q8_0.gguf")


@pytest.mark.parametrize(
    ("model", "message", "requests"),
    [
        ("a/gated", "accept its terms at https://huggingface.co/a/gated and set HF_TOKEN", 2),
        ("a/absent", "neither a local path nor a model", 1),
        ("a/gguf:Q2_K", "Name one of .*m-Q4_K.gguf", 1),
        ("a/gguf/other.gguf", "Name one of", 1),
        ("a/pickled", "no safetensors model", 1),
    ],
)
def test_refusals_are_explained_and_not_retried(hub, hf_files, gguf_files, model, message, requests):
    hub.repos = {"a/gated": hf_files, "a/gguf": gguf_files, "a/pickled": {"pytorch_model.bin": b""}}
    hub.gated = {"a/gated"}
    with pytest.raises(ModelError, match=message):
        fetch(model)
    assert len(hub.requests) == requests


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
    assert kaggle.requests == [HANDLE, f"{HANDLE}/1"]


def kaggle_error(status):
    error = KaggleApiHTTPError("refused")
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
    assert kaggle.requests == [HANDLE]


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
    with pytest.raises(ModelError, match=r"(?s)Gemma 3 270m.*HF_TOKEN.*Kaggle refuses.*no route to host"):
        fetch("270m")
    assert kaggle.requests == ["google/gemma-3/flax/gemma-3-270m-it"]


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
