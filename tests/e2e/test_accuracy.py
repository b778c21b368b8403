"""Prompt logprobs over HTTP against float32 transformers, with every model behind one endpoint."""

import os
from pathlib import Path

import numpy as np
import pytest

from deployments.ray_adapter.local_cluster import LocalCluster
from deployments.router.listener import free_port
from deployments.settings import Settings
from serve_app.cli.launch import wait_until_healthy
from tests.e2e.server import client_for
from tests.goldens import load_golden

TINY = ("qwen3", "gemma-27b-like")
CASES = [  # model, precision, golden
    *((name, "bf16", name) for name in TINY),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bf16", "smollm2"),
    *(
        (f"gemma-3-270m-{form}", precision, "gemma-3-270m")
        for form in ("orbax", "hf")
        for precision in ("bf16", "q8")
    ),
    *(("gemma-3-270m-q8_0.gguf", precision, "gemma-3-270m-q8_0") for precision in ("bf16", "q8")),
]
BOUNDS = {"bf16": 0.0006, "q8": 0.06}
ROUNDED_BOUND = 0.01  # bf16 cannot hold the values of a Q8_0 file


@pytest.fixture(scope="module")
def client(tiny_model):
    folder, port, models = os.environ.get("GEMMA_SERVE_TEST_MODELS"), free_port(), []
    for name, precision, golden in CASES:
        if golden.startswith("gemma-3") and not folder:
            continue
        source = tiny_model(name) if name in TINY else name if golden == "smollm2" else Path(folder, name)
        models.append({"model": str(source), "name": f"{name} {precision}", "precision": precision})
    models = [{**model, "max_batch": 1, "threads": 2, "bf16_dots": False} for model in models]
    settings = Settings(models=models, listen={"port": port})
    with LocalCluster("serve_app.app:build") as cluster:
        assert "ready" in cluster.stages(settings)
        wait_until_healthy(settings.listen)
        yield client_for(f"http://127.0.0.1:{port}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision", "golden"), CASES)
def test_prompt_logprobs(client, request, name, precision, golden):
    if golden.startswith("gemma-3"):
        request.getfixturevalue("test_models")
    tokens, expected = load_golden(golden)["tokens"][:1200], load_golden(golden)["logprobs"][:1199]
    reply = client.completions.create(
        model=f"{name} {precision}",
        prompt=tokens,
        max_tokens=0,
        echo=True,
        logprobs=0,
        extra_body={"add_special_tokens": False},
    )
    error = np.abs(np.subtract(reply.choices[0].logprobs.token_logprobs[1:], expected)).mean()
    print(f"{name} at {precision}: {error:.4f} nats")
    assert error < (ROUNDED_BOUND if (precision, name[-4:]) == ("bf16", "gguf") else BOUNDS[precision])
