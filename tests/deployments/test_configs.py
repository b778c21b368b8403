"""The files in configs/, and what `gemma-serve plan` prints and writes."""

import json
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve._private.build_app import build_app
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.deploy_utils import get_deploy_args
from ray.serve.schema import DeploymentSchema, HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.lineup import Lineup
from deployments.ray_adapter.environment import quiet_environment
from deployments.router.metrics import KeyMeter, Meter, replica_gauges, stale_keys_gauge
from deployments.settings import Batching, Settings
from deployments.sizing import router_bytes
from gemma_engine.models import PRESETS
from serve_app.app import build
from serve_app.cli import main

FOLDER = Path(__file__).parents[2] / "configs"
GIB = 2**30


@pytest.fixture(autouse=True)
def hubs_are_not_asked(monkeypatch):
    monkeypatch.setattr("deployments.revisions.pin", lambda name: f"hf://pinned/{name}")


def deployments_of(text):
    """By name. Checked against Ray's schema and ours. Ray itself ignores keys that it does not know."""
    config = yaml.safe_load(text)
    [application] = ServeDeploySchema.model_validate(config).applications
    overrides = config["applications"][0].get("deployments", [])
    for part, schema in [
        (config, ServeDeploySchema),
        (config["http_options"], HTTPOptionsSchema),
        (config["applications"][0], ServeApplicationSchema),
        *((override, DeploymentSchema) for override in overrides),
    ]:
        assert set(part) <= set(schema.model_fields)
    assert application.import_path == "serve_app.app:build"
    built = build_app(call_user_app_builder_with_args_if_necessary(build, application.args), name="gemma")
    deployments = {deployment.name: deployment for deployment in built.deployments}
    for override in overrides:
        assert override["name"] in deployments
        Batching.model_validate(override["user_config"])
    return deployments


def generations_of(text):
    """By name."""
    lineup = Lineup.model_validate(deployments_of(text)["Supervisor"].user_config)
    return {generation.name: generation for generation in lineup.generations.values()}


@pytest.mark.parametrize("size", PRESETS)
def test_each_size_has_a_config_that_fits_the_nodes_it_names(size):
    name = PRESETS[size].served_name
    text = (FOLDER / f"{name.removesuffix('-it')}.yaml").read_text()
    [generation] = generations_of(text).values()
    assert (generation.name, generation.model.model) == (name, f"hf://pinned/{size}")
    ram = int(re.search(r"(\d+) GiB", text)[1]) * GIB
    assert generation.memory + GIB + router_bytes(ram) < ram


def test_only_a_setting_that_routers_cannot_take_on_gives_them_another_version(monkeypatch):
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_job_id=lambda: "job"))

    def versions(old, new):
        text = (FOLDER / "gemma-3-1b.yaml").read_text().replace(old, new)
        arguments = (
            get_deploy_args(
                name, each._replica_config, deployment_config=each._deployment_config, version=new
            )
            for name, each in deployments_of(text).items()
        )
        return {
            each["deployment_name"]: DeploymentConfig.from_proto_bytes(
                each["deployment_config_proto_bytes"]
            ).version
            for each in arguments
        }

    before = versions("q8", "q8")
    assert versions("q8", "q4") == versions("args:", "args:\n      max_queue: 5") == before
    after = versions("args:", "args:\n      no_auth: true")
    assert [name for name in before if before[name] != after[name]] == ["Router"]


def test_several_variants_behind_one_endpoint():
    assert len(generations_of((FOLDER / "gemma-3-several.yaml").read_text())) == 3


def test_the_ray_service_holds_a_valid_config_that_fits_its_pods():
    spec = yaml.safe_load((FOLDER / "rayservice.yaml").read_text())["spec"]
    wanted = generations_of(spec["serveConfigV2"])["gemma-3-4b-it"]
    [worker] = spec["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    limits = worker["resources"]["limits"]
    assert wanted.cpus <= limits["cpu"]
    assert wanted.memory + GIB < int(limits["memory"].removesuffix("Gi")) * GIB
    assert int(limits["ephemeral-storage"].removesuffix("Gi")) > 8.1 + 4.2  # 4B as published, and packed
    assert spec["rayClusterDeletionDelaySeconds"] >= Settings.model_fields["request_timeout_s"].default


def test_the_ray_service_has_a_key_from_a_secret_that_must_exist():
    spec = yaml.safe_load((FOLDER / "rayservice.yaml").read_text())["spec"]
    variable = yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"]["api_key_env"]
    [head] = spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    [secret] = [each["valueFrom"]["secretKeyRef"] for each in head["env"] if each["name"] == variable]
    assert not secret.get("optional")


def test_the_image_gives_ray_the_environment_that_exec_does(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    of_exec = quiet_environment(tmp_path, loopback_only=False)
    of_image = dict(re.findall(r"((?:RAY_|SERVE_|PYTHON)\w+)=([\w.]+)", (FOLDER / "Dockerfile").read_text()))
    assert of_image == {
        name: value for name, value in of_exec.items() if name.startswith(("RAY_", "SERVE_", "PYTHONSAFE"))
    }


def test_the_dashboard_asks_only_for_metrics_that_exist():
    families = [
        *Meter("m").collect(),
        *replica_gauges("m", []),
        *KeyMeter().collect(),
        stale_keys_gauge(False),
    ]
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}
    known = {family.name + suffix for family in families for suffix in suffixes[family.type]}
    panels = json.loads((FOLDER / "grafana-dashboard.json").read_text())["panels"]
    asked = {
        name
        for panel in panels
        for target in panel["targets"]
        for name in re.findall(r"\w+:\w+", target["expr"])
    }
    assert len(asked) > 10
    assert asked <= known


def test_plan_27b(tmp_path, capsys):
    output = tmp_path / "27b.yaml"
    assert main(shlex.split(f"plan --model 27b --ram 256GiB --cores 64 --nodes 3 -o {output}")) == 0
    printed = capsys.readouterr().out
    assert "2, with 32 threads each (6 in all)" in printed
    assert re.search(r"weights +51\.13 GiB", printed)  # 27,009,002,240 parameters of two bytes, and these:
    assert re.search(r"images +yes, with 0\.82 GiB", printed)
    assert "64 of 1,024 tokens, or 2 of the full context" in printed
    # Of the 120.1 GiB that are a replica's, its cache may take 60.8. The first 131,072 tokens and the 64
    # windows have 36.8 of that. Each further 8,192 tokens take 0.63, and a window of 0.42.
    assert int(re.search(r"earlier prompts +up to ([\d,]+)", printed)[1].replace(",", "")) == pytest.approx(
        131_072 + (60.8 - 36.8) / 1.05 * 8192, rel=0.02
    )

    replica = generations_of(output.read_text())["gemma-3-27b-it"]
    assert (replica.model.replicas, replica.cpus) == (6, 32)
    assert f"{replica.memory / GIB:.2f} GiB" == re.search(r"per replica +(.*)", printed)[1]

    assert main(["plan", *["--model", "1b", "--ram", "8GiB", "--cores", "4", "-o"], str(output)]) == 1
    assert "File exists" in capsys.readouterr().err


def test_what_does_not_fit_is_refused_with_choices_that_do(capsys):
    node = ["--ram", "32GiB", "--cores", "16"]
    assert main(["plan", "--model", "27b", "--max-context", "131072", *node]) == 1
    message, choices = capsys.readouterr().err.split("The nearest that fit:\n")
    assert "Too little memory" in message
    choices = [shlex.split(line) for line in choices.splitlines()]
    assert [choice[1:4:2] for choice in choices] == [["27b", "q4"], ["4b", "auto"]]
    for choice in choices:
        assert main(["plan", *choice, *node]) == 0


@pytest.mark.parametrize("ram", ["256", "lots", "-1GiB"])
def test_a_size_needs_a_number_and_a_unit(capsys, ram):
    with pytest.raises(SystemExit):
        main(["plan", "--model", "1b", f"--ram={ram}", "--cores", "4"])
    assert "--ram" in capsys.readouterr().err
