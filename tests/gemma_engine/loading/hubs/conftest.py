import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook

from gemma_engine.loading.hubs import remote
from tests.gemma_engine.loading.hubs.mock_hub import Hub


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
