import io
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import kagglehub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook
from kagglehub.cache import Cache
from kagglehub.handle import parse_model_handle

from gemma_engine.loading.hubs import remote
from tests.gemma_engine.loading.hubs.mock_hub import Hub, contents
from tests.gemma_engine.loading.writers import write_gguf


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
    monkeypatch.setattr(remote, "RETRY_PAUSES_S", (0, 0))
    hooks = {"request": [hf_request_event_hook]}
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(hub), event_hooks=hooks, timeout=None)
    )
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.fixture(autouse=True)
def kaggle(tmp_path, monkeypatch):
    kaggle = SimpleNamespace(credentials=None, error=None, requests=[])

    def model_download(handle):
        kaggle.requests.append(handle)
        model = parse_model_handle(handle)
        Path(Cache().get_path(model)).mkdir(parents=True)
        Cache().mark_as_complete(model)
        return Cache().get_path(model)

    def start_download(request):
        if kaggle.error:
            raise kaggle.error
        return io.BytesIO()

    models = SimpleNamespace(
        get_model_instance=lambda request: SimpleNamespace(version_number=2, total_uncompressed_bytes=1000),
        download_model_instance_version=start_download,
    )
    client = SimpleNamespace(models=SimpleNamespace(model_api_client=models))
    monkeypatch.setattr(kagglehub.clients, "build_kaggle_client", lambda: nullcontext(client))
    monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path / "kaggle-cache"))
    monkeypatch.setattr(kagglehub, "model_download", model_download)
    monkeypatch.setattr(kagglehub.config, "get_kaggle_credentials", lambda: kaggle.credentials)
    return kaggle


@pytest.fixture
def gguf_files(tmp_path):
    data = write_gguf(tmp_path / "made.gguf").read_bytes()
    (tmp_path / "parts").mkdir()
    write_gguf(tmp_path / "parts" / "m-BF16.gguf", split_max_tensors=50)
    parts = {f"big/{name}": part for name, part in contents(tmp_path / "parts").items()}
    names = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-Q8_0.gguf", "m-f16.gguf", "mmproj-Q8_0.gguf"]
    return {name: data + name.encode() for name in names} | parts | {"config.json": b"{}"}
