from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError
from ray.serve import Application
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve.schema import ServeDeploySchema

from deployments import sizing
from deployments.settings import ModelSettings, Settings
from gemma_engine.spec import EngineOptions
from serve_app.app import build

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("gemma-*.yaml"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_a_config_builds_as_serve_would_build_it(path):
    config = yaml.safe_load(path.read_text())
    assert set(config) <= set(ServeDeploySchema.model_fields)  # Serve would ignore a misspelt key
    [application] = ServeDeploySchema.model_validate(config).applications
    assert application.import_path == "serve_app.app:build"
    assert isinstance(call_user_app_builder_with_args_if_necessary(build, application.args), Application)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"models": [{"model": "1b"}], "batchsize": 1}, "batchsize"),
        ({"models": [{"model": "1b", "replica": 2}]}, "replica"),
        ({"models": []}, "at least 1"),
        ({"models": [{"model": "/a/m.gguf"}, {"model": "/b/m.gguf"}]}, "2 models are called 'm'"),
    ],
)
def test_bad_args_are_named(args, words):
    with pytest.raises(ValidationError, match=words):
        call_user_app_builder_with_args_if_necessary(build, args)


def test_every_engine_option_is_a_key_with_the_engines_default():
    assert {field.name for field in fields(EngineOptions)} <= set(ModelSettings.model_fields)
    assert ModelSettings(model="1b").engine_options == EngineOptions()
    assert ModelSettings(model="1b", cache_bytes="2GiB").engine_options.cache_bytes == 2 << 30


@pytest.mark.parametrize(
    ("model", "name"),
    [("4B", "gemma-3-4b-it"), ("org/model", "org/model"), ("/models/m-q8.gguf", "m-q8"), ("/models/m/", "m")],
)
def test_default_names(model, name):
    assert ModelSettings(model=model).served_name == name


@pytest.mark.parametrize(("cores", "threads"), [(17, [4, 3, 3]), (2, [4, 1, 1])])
def test_cores_that_are_left_are_shared_equally(monkeypatch, cores, threads):
    monkeypatch.setattr(sizing, "usable_cores", lambda: cores)
    models = [{"model": "12b", "threads": 4, "replicas": 2}, {"model": "4b"}, {"model": "1b", "replicas": 2}]
    assert [model.threads for model in sizing.share_cores(Settings(models=models)).models] == threads
