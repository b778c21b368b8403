"""What makes a model another generation, and what leaves its replicas alone."""

import shutil

import pytest

from deployments import sizing
from deployments.lineup import line_up
from deployments.settings import Settings
from deployments.supervisor.room import Node, fits
from tests.simulated_service import generation
from tests.tiny_adapters import write_tiny_adapter


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("gemma-27b-like"), tmp_path / "model")


def first_of(*models):
    return next(iter(line_up(Settings(models=models)).generations.values()))


def test_scaling_adapters_other_models_and_stray_files_keep_its_id(folder, monkeypatch):
    monkeypatch.setattr(sizing, "usable_cores", lambda: 8)
    model = {"model": str(folder)}
    before = first_of(model)
    adapter = write_tiny_adapter("plain", folder / "adapter", folder)
    (folder / "service.yaml").touch()
    live = {"replicas": 2, "on_demand": True, "adapters": {"a": str(adapter)}}
    after = first_of(model | live, {"model": "random:270m"})
    assert (after.id, before.model.threads, after.model.threads) == (before.id, 8, 2)
    continued = before.continued_as(after)
    assert (continued.model.threads, continued.model.replicas, list(continued.adapter_keys)) == (8, 2, ["a"])


def test_another_option_or_a_file_that_is_saved_again_changes_its_id(folder):
    model = {"model": str(folder)}
    ids = [first_of(model).id, first_of(model | {"precision": "q8"}).id]
    for name in ("model.safetensors", "config.json"):
        (folder / name).write_bytes((folder / name).read_bytes())
        ids.append(first_of(model).id)
    assert len(set(ids)) == 4


def test_a_model_needs_a_replica_unless_it_is_on_demand():
    for fields, advice in [
        ({"replicas": 0}, "set on_demand"),
        ({"idle_s": 5}, "only for a model that is on_demand"),
    ]:
        with pytest.raises(ValueError, match=advice):
            Settings(models=[{"model": "a"} | fields])


@pytest.mark.parametrize(
    ("memory", "count", "per_node", "is_room"),
    [(6, 2, None, True), (6, 3, None, False), (3, 6, None, True), (1, 9, None, False), (1, 3, 1, False)],
)
def test_a_replica_needs_its_room_on_one_node(memory, count, per_node, is_room):
    nodes = [Node(cpus=0, memory=100), Node(4, 10), Node(4, 10)]
    assert fits(nodes, [(generation("m", memory, max_replicas_per_node=per_node), count)]) == is_room
