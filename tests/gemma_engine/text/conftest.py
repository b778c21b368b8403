from pathlib import Path

import pytest

from gemma_engine.loading import fetch
from gemma_engine.models import FAMILIES, PRESETS


@pytest.fixture(scope="session")
def gemma_proto(test_models):
    return (test_models / "gemma-3-270m-hf" / "tokenizer.model").read_bytes()


@pytest.fixture(scope="session")
def gemma(test_models):
    return FAMILIES["gemma3"].tokenizer_from_folder(test_models / "gemma-3-270m-hf", PRESETS["270m"].config)


@pytest.fixture(scope="session")
def smollm_folder():
    return Path(fetch("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture(scope="session")
def smollm(smollm_folder):
    return FAMILIES["llama"].tokenizer_from_folder(smollm_folder, PRESETS["270m"].config)
