import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from gemma_engine.text import gemma_tokenizer, tokenizer_from_folder


@pytest.fixture(scope="session")
def gemma_proto():
    folder = os.environ.get("GEMMA_SERVE_TEST_MODELS")
    if not folder:
        pytest.skip("set GEMMA_SERVE_TEST_MODELS to test with Gemma's real vocabulary")
    return (Path(folder) / "gemma-3-270m-hf" / "tokenizer.model").read_bytes()


@pytest.fixture(scope="session")
def gemma(gemma_proto):
    return gemma_tokenizer(gemma_proto)


@pytest.fixture(scope="session")
def smollm_folder():
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json"))


@pytest.fixture(scope="session")
def smollm(smollm_folder):
    return tokenizer_from_folder(smollm_folder, "llama")
