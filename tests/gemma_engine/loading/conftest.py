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
