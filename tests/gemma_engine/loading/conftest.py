import hashlib
import json

import pytest


@pytest.fixture(autouse=True)
def weight_cache(tmp_path_factory, monkeypatch):
    """The folder of cached weights, empty for each test."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("GEMMA_SERVE_CACHE", str(folder))
    monkeypatch.delenv("GEMMA_SERVE_WEIGHT_CACHE_GIB", raising=False)
    return folder / "weights"


@pytest.fixture(autouse=True)
def only_warnings(caplog):
    """A command that an earlier test ran will have switched the engine's progress on."""
    caplog.set_level("WARNING", "gemma_engine")


@pytest.fixture
def create(tmp_path, monkeypatch):
    """As `ollama create` does."""
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))

    def create(place, **blobs):
        manifest, layers = store / "manifests" / place, []
        for folder in (manifest.parent, store / "blobs"):
            folder.mkdir(parents=True, exist_ok=True)
        for kind, data in blobs.items():
            digest = hashlib.sha256(data).hexdigest()
            (store / "blobs" / f"sha256-{digest}").write_bytes(data)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return str(manifest)

    return create
