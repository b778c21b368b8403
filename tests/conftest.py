import functools
import os
from pathlib import Path

import pytest

from tests.downloads import download_templates
from tests.k_quants import write_mixed_gguf
from tests.tiny_adapters import ADAPTERS, write_tiny_adapter
from tests.tiny_hearing import write_hearing_model
from tests.tiny_hybrid import write_hybrid
from tests.tiny_models import write_tiny_model
from tests.tiny_towers import write_seeing_model

# Or many of Ray's functions would start a Ray of their own, which queries cloud metadata addresses.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of packed weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMA_SERVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def test_models():
    folder = os.environ.get("GEMMA_SERVE_TEST_MODELS")
    if not folder:
        pytest.skip("GEMMA_SERVE_TEST_MODELS does not name a folder with Gemma 3 270M")
    return Path(folder)


@pytest.fixture(scope="session")
def templates(tmp_path_factory):
    return download_templates(tmp_path_factory.mktemp("trl"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return functools.cache(
        lambda name, **sizes: write_tiny_model(name, tmp_path_factory.mktemp(name), **sizes)
    )


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return functools.cache(lambda name: write_seeing_model(name, tmp_path_factory.mktemp(f"{name}-seeing")))


@pytest.fixture(scope="session")
def hearing_model(tmp_path_factory):
    return functools.cache(lambda name: write_hearing_model(name, tmp_path_factory.mktemp(f"{name}-hearing")))


@pytest.fixture(scope="session")
def hybrid_model(templates, tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid"), templates["qwen3_5_nothink"])


@pytest.fixture(scope="session")
def tiny_adapter(tiny_model, tmp_path_factory):
    """`base` names another model than the adapter's own, and `changes` are to its config."""

    def write(name, base=None, **changes):
        folder = tmp_path_factory.mktemp("adapter") / name
        return write_tiny_adapter(name, folder, tiny_model(base or ADAPTERS[name][0]), **changes)

    return write


@pytest.fixture(scope="session")
def k_quant_model(tmp_path_factory):
    return write_mixed_gguf(tmp_path_factory.mktemp("k-quants") / "mixed.gguf")
