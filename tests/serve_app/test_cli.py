"""From a plan to a service, and the flags that people bring with them."""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from deployments.router.listener import free_port
from serve_app.api.keyring import Keyring
from serve_app.cli import main, serve
from serve_app.cli.console import UsageError

CONFIGS = Path(__file__).parents[2] / "configs"


def settings_of(*arguments):
    parser = argparse.ArgumentParser()
    serve.add_parser(parser.add_subparsers())
    return serve.read_settings(parser.parse_args(["serve", *map(str, arguments)]))


def test_both_commands_that_plan_prints_give_its_settings(tmp_path, capsys):
    plan, settings = shlex.split("plan --model gemma-3-27b-it --ram 256GiB --cores 64 --no-images"), []
    for more in ([], ["-o", str(tmp_path / "my plan.yaml")]):
        assert main(plan + more) == 0
        printed = capsys.readouterr().out
        assert printed.startswith("gemma-3-27b-it on") and "bf16, as the model is stored" in printed
        settings.append(settings_of(*shlex.split(printed.splitlines()[-1])[2:]))
    (model,) = settings[0].models
    assert settings[0] == settings[1]
    assert (model.model, model.replicas, model.threads, model.images) == ("27b", 2, 32, False)


def test_a_config_keeps_its_models_and_takes_the_services_flags():
    settings = settings_of("--config", CONFIGS / "gemma-3-several.yaml", "--port", 9000, "--max-queue", 5)
    assert (len(settings.models), settings.listen.port, settings.max_queue) == (3, 9000, 5)
    with pytest.raises(UsageError, match="with --config, set threads in"):
        settings_of("--config", CONFIGS / "gemma-3-4b.yaml", "--threads", 2)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("threads:", "treads:", r"models\.0\.treads: Extra inputs"),
        ("applications:", "application:", "must have one entry under `applications`"),
        ("  port", "\tport", "is not YAML"),
        (
            "    args:",
            "    runtime_env: {env_vars: {GEMMA_SERVE_API_KEY: k}}\n    args:",
            "has a runtime_env",
        ),
        ("          precision:", "          model: 1b\n          precision:", "repeats the key 'model'"),
        ("serve_app.app", "other", "its import_path must be"),
    ],
)
def test_a_faulty_config_is_explained(tmp_path, old, new, cause):
    (file := tmp_path / "a.yaml").write_text((CONFIGS / "gemma-3-4b.yaml").read_text().replace(old, new))
    with pytest.raises(UsageError, match=cause):
        settings_of("--config", file)


def test_the_model_needs_no_flag():
    assert settings_of("1b", "--threads", 1) == settings_of("--model", "gemma-3-1b-it", "--threads", 1)


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ("serve -hf a/b -c 4096", "for -hf, use --model; for -c, use --max-context"),
        (
            "serve 1b --max_model_len=9 -ngl 0",
            "use --max-context; leave out -ngl: everything runs on the CPU",
        ),
        ("plan -m 1b -np 4", "for -m, use --model; for -np, use --max-batch"),
        ("serve --colour", "unrecognized arguments: --colour"),
    ],
)
def test_other_servers_flags_are_answered_with_ours(capsys, command, answer):
    with pytest.raises(SystemExit):
        main(command.split())
    printed = capsys.readouterr().err
    assert printed.startswith(f"usage: gemma-serve {command.split()[0]} ") and answer in printed


def test_deploying_with_no_ray_says_so_in_a_line(capsys):
    assert main(["exec", "serve", "deploy", "a.yaml", "-a", f"http://127.0.0.1:{free_port()}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "no Ray answers at" in line


@pytest.mark.parametrize(("unbuffered", "status"), [("1", 141), ("", 0)])
def test_a_reader_that_has_left_causes_no_traceback_and_the_config_is_written(tmp_path, unbuffered, status):
    reading, writing = os.pipe()
    os.close(reading)
    config = tmp_path / "a.yaml"
    command = [sys.executable, "-m", "serve_app.cli", "plan", "1b", "--ram=16GiB", "--cores=4", "-o", config]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with os.fdopen(writing) as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, env=environment)
    assert (result.returncode, result.stderr) == (status, f"Wrote {config}.\n")


def test_a_key_on_the_command_line_holds_although_the_config_names_a_variable(tmp_path, monkeypatch):
    def stop(settings):
        assert Keyring(settings).find("of-the-flag")
        raise UsageError("far enough")

    monkeypatch.setattr(os, "environ", os.environ | {"TEAM_KEYS": "of-the-variable"})
    monkeypatch.setattr(serve, "check_keys", stop)
    text = (CONFIGS / "gemma-3-4b.yaml").read_text()
    (config := tmp_path / "a.yaml").write_text(
        text.replace("    args:", "    args:\n      api_key_env: TEAM_KEYS")
    )
    assert main(["serve", f"--config={config}", f"--port={free_port()}", "--api-key=of-the-flag"]) == 1
