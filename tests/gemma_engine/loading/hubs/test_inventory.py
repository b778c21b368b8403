"""`gemma-serve pull`, `list` and `rm`, with an in-process hub."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from gemma_engine import Engine
from gemma_engine.loading import fetch
from gemma_engine.loading.packing import weights
from serve_app.cli import main
from tests.gemma_engine.loading.formats.test_ollama import KEYS
from tests.gemma_engine.loading.hubs.mock_hub import contents
from tests.gemma_engine.loading.hubs.test_fetch import HANDLE
from tests.gemma_engine.loading.writers import write_gguf
from tests.serve_app.test_cli import settings_of


@pytest.fixture(autouse=True)
def no_ollama(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))


@pytest.fixture
def run(capsys):
    def run(command, code=0):
        assert main(shlex.split(command)) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


@pytest.fixture
def listed(run):
    return lambda: {
        name: rest for name, *rest in (re.split(r"  +", row) for row in run("list").splitlines()[1:])
    }


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_what_is_pulled_is_listed_serves_with_no_network_and_no_packing_and_can_be_removed(
    run, listed, hub, tiny_model, monkeypatch, weight_cache
):
    hub.repos = {name: contents(tiny_model("qwen3")) for name in ("a/one", "a/one-more")}
    assert "No model" in run("list")
    run("pull a/one a/one-more --precision q8")
    origin, _, packed = listed()["a/one"]
    assert (origin, packed.endswith("MiB (q8)"), len(listed())) == ("Hugging Face", True, 2)

    hub.online = False
    assert "Nothing on this disk is called 'a'" in run("rm a/one a", code=1)
    run("rm a/one")
    assert list(listed()) == ["a/one-more"]
    monkeypatch.setattr(weights, "_fill", lambda *_: pytest.fail("it packed again"))
    assert len(Engine.load("a/one-more", precision="q8", max_batch=1).generate("a", max_tokens=2).tokens) == 2
    run("rm a/one-more")
    assert not [*weight_cache.glob("*.packed"), *Path(constants.HF_HUB_CACHE).glob("models--*")]


def test_one_gguf_is_removed_and_the_tower_stays_while_another_needs_it(run, listed, hub, gguf_files):
    hub.repos["a/m"] = gguf_files
    run("pull a/m:Q8_0 a/m:Q4_K_M a/m:BF16")
    split = "a/m/big/m-BF16-00001-of-00002.gguf"
    assert list(listed()) == [split, "a/m/m-Q4_K_M.gguf", "a/m/m-Q8_0.gguf"]
    assert "could mean any of these" in run("rm a/m", code=1)
    run(f"rm a/m:q8_0 {split}")
    left = {path.name for path in files_in(constants.HF_HUB_CACHE) if path.suffix == ".gguf"}
    assert left == {"m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"}
    assert len(list(Path(constants.HF_HUB_CACHE).glob("*/blobs/*"))) == 2


def test_ollamas_files_and_the_users_own_are_never_removed(run, listed, create, tmp_path):
    own = write_gguf(tmp_path / "own.gguf", keys=KEYS)
    create("registry.ollama.ai/library/m/latest", model=own.read_bytes())
    before = files_in(tmp_path / "store")
    assert "`ollama rm` removes it" in run("rm ollama:m", code=1)
    run("pull ollama:m own.gguf")
    assert {name: row[0] for name, row in listed().items()} == {
        "ollama:m:latest": "Ollama",
        str(own): "a path",
    }
    assert run("rm ollama:m own.gguf").count("left as they are") == 2
    assert (files_in(tmp_path / "store"), own.exists()) == (before, True)
    assert {name: row[2] for name, row in listed().items()} == {"ollama:m:latest": "-"}


def test_a_download_from_kaggle_goes_by_its_size_too(run, listed, kaggle):
    folder = Path(fetch(HANDLE))
    assert list(listed()) == [f"{HANDLE}/2"]
    run("rm 1b")
    assert list(folder.parent.iterdir()) == []


def test_a_folder_that_was_filled_serves_elsewhere_with_the_same_names_and_answers(
    run,
    hub,
    tiny_model,
    tiny_adapter,
    create,
    tmp_path,
    monkeypatch,
):
    hub.repos = {"a/base": contents(tiny_model("gemma-27b-like")), "a/lora": contents(tiny_adapter("plain"))}
    gguf = write_gguf(tmp_path / "m.gguf", keys=KEYS).read_bytes()
    hub.repos["a/m"] = {"m-Q8_0.gguf": gguf, "mmproj-Q8_0.gguf": b"tower"}
    create("registry.ollama.ai/library/m/latest", model=gguf, system=b"ab")
    flags = "--model a/base --adapter legal=a/lora --model a/m --model ollama:m --precision q8"

    def served(flags):
        models = settings_of(*flags).models
        engines = (Engine.load(each.model, **dict(each.engine_options) | {"max_batch": 1}) for each in models)
        return {
            model.served_name: engine.card.fingerprints for model, engine in zip(models, engines, strict=True)
        }

    expected = served(flags.split())
    command = run(f"pull {flags} --to stick")
    assert run(f"pull {flags} --to stick") == command
    carried = shutil.move(tmp_path / "stick", tmp_path / "carried")
    for folder in (constants.HF_HUB_CACHE, tmp_path / "store"):
        shutil.rmtree(folder)
    hub.online = False
    monkeypatch.chdir(carried)
    assert served(shlex.split(command)[2:]) == expected
    assert (carried / "m-Q8_0" / "mmproj-Q8_0.gguf").read_bytes() == b"tower"


def test_a_copy_replaces_nothing(run, tmp_path):
    write_gguf(tmp_path / "m.gguf")
    (other := tmp_path / "stick" / "m").mkdir(parents=True)
    (other / "m.gguf").write_text("another")
    assert "is there already" in run("pull m.gguf --to stick", code=1)
    assert (other / "m.gguf").read_text() == "another"
