"""What the command does before Ray is given its settings."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from deployments.router.listener import free_port
from deployments.settings import ModelSettings
from gemma_engine.errors import ModelError
from serve_app import cli
from serve_app.cli import preflight, preparation, serve
from tests.e2e.server import ROOT


class RayWouldStart(Exception):
    pass


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the settings with which Ray would have started (None if refused), and what was printed."""

    def stages(settings):
        raise RayWouldStart(settings)

    monkeypatch.setattr(serve, "LocalCluster", lambda *_: nullcontext(SimpleNamespace(stages=stages)))

    def run(*flags):
        try:
            assert cli.main(["serve", "--port", str(free_port()), *map(str, flags)]) == 1
        except RayWouldStart as started:
            return started.args[0], capsys.readouterr().err
        return None, capsys.readouterr().err

    return run


def refusal(run, *flags):
    settings, output = run(*flags)
    assert settings is None
    return output[output.index("gemma-serve: ") :]


def test_flags_fill_the_settings(run, tiny_model):
    flags = "--name a --precision q8 --replicas 2 --threads 3 --max-context 128 --max-batch 5 --ops reference"
    flags += " --batch-size 6 --batch-wait-ms 7.5 --max-queue 8 --no-speculation --no-prefix-cache"
    settings, _ = run("--model", tiny_model("qwen3"), *flags.split())
    [model] = settings.models
    assert (settings.batch_size, settings.batch_wait_ms, settings.max_queue) == (6, 7.5, 8)
    assert model == ModelSettings(
        model=str(tiny_model("qwen3")),
        name="a",
        precision="q8",
        replicas=2,
        threads=3,
        max_context=128,
        max_batch=5,
        ops="reference",
        speculation=False,
        prefix_cache=False,
        cache_bytes=model.cache_bytes,
        memory_share=model.memory_share,
        step_tokens=256,
    )


@pytest.mark.parametrize(
    "flag", ["--replicas=0", "--port=70000", "--batch-wait-ms=nan", "--cache-bytes=lots"]
)
def test_a_bad_value_names_its_flag(run, flag):
    assert f"{flag.split('=')[0]} cannot be" in refusal(run, flag)


def test_a_busy_port(run):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        assert f"port {port} is in use" in refusal(run, "--port", port)


def test_a_missing_truncated_or_unsupported_model(run, tiny_model, tmp_path):
    assert "does not exist" in refusal(run, "--model", tmp_path / "absent")
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    os.truncate(folder / "model.safetensors", 100_000)
    assert "model.safetensors" in refusal(run, "--model", folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert "mamba" in refusal(run, "--model", folder)


def test_replicas_must_fit_in_memory_together(run, monkeypatch):
    monkeypatch.setattr(preparation, "available_memory", lambda: 4 << 30)
    assert run("--model", "random:270m")[0]
    message = refusal(run, "--model", "random:270m", "--replicas", 4)
    assert "Too little memory" in message and "--replicas" in message


def test_kernels_that_do_not_load_stop_all_but_the_reference_ops(run, monkeypatch):
    def select_variant():
        raise ModelError("no kernels")

    monkeypatch.setattr(preflight, "select_variant", select_variant)
    assert "no kernels" in refusal(run, "--model", "random:270m")
    assert run("--model", "random:270m", "--ops", "reference")[0]


@pytest.fixture
def hub(monkeypatch, tiny_model):
    """The names that can be fetched."""
    available = {preflight.FALLBACK_MODEL}

    def fetch(name, options, check=None):
        if name not in available:
            raise ModelError("Accept the terms and set HF_TOKEN.")
        return str(tiny_model("qwen3"))

    monkeypatch.setattr(preflight, "fetch_for", fetch)
    return available


def test_the_default_model_is_gemma_at_q8(run, hub):
    hub.add("270m")
    [model] = run()[0].models
    assert (model.served_name, model.precision) == ("gemma-3-270m-it", "q8")


def test_without_gemma_the_default_says_so_and_serves_another_under_its_own_name(run, hub):
    settings, output = run("--name", "gemma")
    assert settings.models[0].served_name == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "set HF_TOKEN" in output and "instead" in output


def test_a_model_that_was_asked_for_is_never_replaced(run, hub):
    assert "set HF_TOKEN" in refusal(run, "--model", "270m")


def test_exec_moves_home_for_ray_and_keeps_the_caches(tmp_path):
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    command = [sys.executable, "-m", "serve_app.cli", "exec", sys.executable, "-c", show]
    outer = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT), "RAY_USAGE_STATS_ENABLED": "1", "HF_HOME": "/hf"}
    inner = json.loads(subprocess.check_output(command, env=outer))
    home = tmp_path / ".cache/gemma-serve/ray-home"
    assert (inner["HOME"], inner["GEMMA_SERVE_CACHE"]) == (str(home), str(home.parent))
    assert (inner["HF_HOME"], inner["KAGGLE_CONFIG_DIR"]) == ("/hf", str(tmp_path / ".kaggle"))
    assert inner["RAY_USAGE_STATS_ENABLED"] == "0"
    assert (home / "ray_bootstrap_config.yaml").exists()
    assert (home / ".ray/auth_token").stat().st_mode & 0o777 == 0o600
