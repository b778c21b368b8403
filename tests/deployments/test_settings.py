import pytest
from pydantic import ValidationError
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary

from deployments import sizing
from deployments.settings import ModelSettings, Settings
from gemma_engine.types import EngineOptions
from serve_app.app import build


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"models": [{"model": "1b"}], "batchsize": 1}, "batchsize"),
        ({"models": [{"model": "1b", "replica": 2}]}, "replica"),
        ({"models": [{"model": "1b", "autoscaling": {"max_replicas": 2, "delay": 1}}]}, "delay"),
        (
            {"models": [{"model": "1b", "replicas": 3, "autoscaling": {"max_replicas": 2}}]},
            "max_replicas is 2",
        ),
        ({"models": [{"model": "1b"}], "routers": 2, "listen": {}}, "several routers"),
        ({"models": []}, "at least 1"),
        ({"models": [{"model": "/a/m.gguf"}, {"model": "/b/m.gguf"}]}, "2 models are called 'm'"),
    ],
)
def test_bad_args_are_named(args, words):
    with pytest.raises(ValidationError, match=words):
        call_user_app_builder_with_args_if_necessary(build, args)


def test_every_engine_option_is_a_key_with_the_engines_default():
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
    assert [model.threads for model in sizing.share_cores(Settings(models=models).models)] == threads
