"""Repositories, folders and stores with the names that publishers use, and a tiny Gemma 4 behind them."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import pytest

from gemma_engine import Engine, ModelError
from gemma_engine.chat_prompt import encode_chat
from gemma_engine.images import Picture
from gemma_engine.loading import fetch, fetch_for, open_checkpoint
from gemma_engine.loading.choices import describe_choices
from gemma_engine.loading.draft import open_draft
from gemma_engine.loading.formats.gguf_names import gguf_models
from gemma_engine.loading.memory_plan import plan_memory
from gemma_engine.text import ChatOptions, Message
from gemma_engine.text.chat import IMAGE
from gemma_engine.types import EngineOptions, Request, Sampling
from serve_app.cli import main
from tests.conversions import write_converted, write_mmproj, write_seeing_gguf
from tests.gemma_engine.running import run
from tests.goldens import load_golden
from tests.pictures import blobs, saved
from tests.tiny_models import ASSISTANT

E2B = "gemma-e2b-like"
PUBLISHED = load_golden("published")
NAMES = {repo: facts["files"] for repo, facts in PUBLISHED["repositories"].items()}
# The list for this one is known to lack Unsloth's usual files.
NAMES["unsloth/gemma-4-E4B-it-GGUF"] += ["gemma-4-E4B-it-Q8_0.gguf", "mmproj-BF16.gguf", "imatrix.gguf"]
SPELLINGS = {  # and the model, tower and drafter that they mean
    "ggml-org/gemma-4-E4B-it-GGUF": ("*-Q8_0", "mmproj-*-BF16", "mtp-*-Q8_0"),
    "ggml-org/gemma-4-E4B-it-GGUF:Q8_0": ("*-Q8_0", "mmproj-*-BF16", "mtp-*-Q8_0"),
    "ggml-org/gemma-4-12B-it-GGUF:q4_0": ("*-Q4_0", "mmproj-*-Q8_0", "mtp-*-Q8_0"),
    "ggml-org/gemma-4-26B-A4B-it-GGUF": ("*-Q4_0", "mmproj-*-BF16", "mtp-*-Q4_0"),
    "unsloth/gemma-4-E4B-it-GGUF": ("*-Q8_0", "mmproj-BF16", "MTP/mtp-*-Q8_0"),
    "unsloth/gemma-4-E4B-it-GGUF:Q8_0": ("*-Q8_0", "mmproj-BF16", "MTP/mtp-*-Q8_0"),
    "unsloth/gemma-4-E4B-it-GGUF:Q4_K_M": ("*-Q4_K_M", "mmproj-BF16", "MTP/mtp-*-Q8_0"),
    "unsloth/gemma-4-E4B-it-GGUF:UD-Q4_K_XL": ("*-UD-Q4_K_XL", "mmproj-BF16", "MTP/mtp-*-Q8_0"),
    "unsloth/gemma-4-31B-it-GGUF:UD-Q4_K_XL": ("*-UD-Q4_K_XL", "mmproj-BF16", "mtp-*"),
    "unsloth/gemma-4-26B-A4B-it-qat-GGUF": ("*-UD-Q4_K_XL", "mmproj-BF16", "MTP/mtp-gemma-4-26B-A4B-it-Q8_0"),
}
SMALL = {"max_batch": 1, "step_tokens": 16, "introspection": False}


def undecided(tensors):
    """Every token is then as likely as any other. So two random models draw alike, and guesses are right."""
    values, kind = tensors["output_norm.weight"]
    return tensors | {"output_norm.weight": (0 * values, kind)}


@pytest.fixture(scope="module")
def parts(seeing_model, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return {
        "model": write_seeing_gguf(E2B, seeing_model(E2B), folder / "a", undecided).read_bytes(),
        "projector": write_mmproj(E2B, seeing_model(E2B), folder / "b").read_bytes(),
        "draft": write_converted(ASSISTANT, tiny_model(ASSISTANT), folder / "c", undecided).read_bytes(),
    }


def behind(names, parts):
    kinds = {"gemma-": parts["model"], "mmproj-": parts["projector"], "mtp-": parts["draft"]}
    return {
        name: next((data for start, data in kinds.items() if Path(name).name.startswith(start)), b"other")
        for name in names
    }


def write_folder(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def planned(model, **options):
    return plan_memory(open_checkpoint(fetch(str(model))), EngineOptions(**options))


def assert_serves_whole(model):
    engine, picture = Engine.load(model, **SMALL), Picture(saved(blobs(0, 40, 30)), "low")
    tokens, spans, media = encode_chat(
        engine.card, [Message("user", f"{IMAGE}What?")], [picture], ChatOptions()
    )
    engine.add(Request("a", tokens, 21, Sampling(top_k=64), ignore_eos=True, spans=spans, media=media))
    sizes = []
    while engine.busy:
        sizes += [len(event.tokens) for event in engine.step() if event.tokens]
    assert engine.stats.encoded_spans == 1
    assert sum(sizes) == 21 and len(sizes) < 14


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_repository_gives_its_model_tower_and_drafter(hub, parts, spelling):
    repo = spelling.partition(":")[0]
    hub.repos[repo] = behind(NAMES[repo], parts)
    stem = repo.partition("/")[2].removesuffix("-GGUF")
    files = [f"{name.replace('*', stem)}.gguf" for name in SPELLINGS[spelling]]
    plan = planned(spelling)
    assert [
        each.source.split(f"/{hub.main}/")[1] for each in (plan, plan.towers["images"], plan.draft)
    ] == files
    assert len(hub.downloads) == 3

    hub.requests.clear()
    assert planned(spelling).source == plan.source
    assert not hub.requests


@pytest.mark.parametrize(
    ("size", "options", "fetched"),
    [
        ("E4B", {"drafter": False}, ["mmproj"]),
        ("E4B", {"speculation": False}, ["mmproj"]),
        ("E4B", {"draft_model": "another", "mmproj": "another"}, []),
        ("E4B", {"images": False, "audio": False}, ["mtp"]),
        ("E4B", {"images": False}, ["mmproj", "mtp"]),  # which has its audio tower too
        ("26B-A4B", {"images": False}, ["mtp"]),
    ],
)
def test_what_is_switched_off_is_fetched_only_once_it_is_on(hub, parts, size, options, fetched):
    def kinds():
        return sorted(name.partition("-")[0] for name in hub.downloads)

    repo = f"ggml-org/gemma-4-{size}-it-GGUF"
    hub.repos[repo] = behind(NAMES[repo], parts)
    for name in (f"gemma-4-{size}", repo):  # by the second time it is in the cache
        fetch_for(name, EngineOptions(**options))
        assert kinds() == ["gemma", *fetched]
    fetch_for(repo, EngineOptions())
    assert kinds() == ["gemma", "mmproj", "mtp"]


@pytest.mark.parametrize("command", ["pull", "plan"])
def test_commands_do_not_fetch_what_is_switched_off(hub, parts, command):
    repo = "ggml-org/gemma-4-E4B-it-GGUF"
    hub.repos[repo] = behind(NAMES[repo], parts)
    machine = ["--cores", "8", "--ram", "16GiB"] if command == "plan" else []
    assert main([command, repo, "--no-images", "--no-audio", "--no-drafter", *machine]) == 0
    assert hub.downloads == ["gemma-4-E4B-it-Q8_0.gguf"]


def test_a_tower_or_a_draft_model_that_is_named_comes_alone(hub, parts, gguf_files):
    repo = "ggml-org/gemma-4-E4B-it-GGUF"
    hub.repos = {repo: behind(NAMES[repo], parts), "a/b": gguf_files}
    fetch(f"{repo}/mmproj-gemma-4-E4B-it-Q8_0.gguf")
    with suppress(ModelError):  # whether it fits does not matter here
        open_draft("a/b", open_checkpoint("random:270m"))
    assert hub.downloads == ["mmproj-gemma-4-E4B-it-Q8_0.gguf", "m-Q8_0.gguf"]


@pytest.mark.parametrize("spelling", ["ggml-org/gemma-4-E4B-it-GGUF", "unsloth/gemma-4-26B-A4B-it-qat-GGUF"])
def test_they_serve_a_picture_with_accepted_guesses(hub, parts, spelling):
    hub.repos[spelling] = behind(NAMES[spelling], parts)
    assert_serves_whole(spelling)


def test_so_does_the_store_of_ollama_0_40(parts, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))

    def blob(data):
        digest = hashlib.sha256(data).hexdigest()
        write_folder(store, {f"blobs/sha256-{digest}": data})
        return f"sha256:{digest}"

    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob(data)}
        for kind, data in parts.items()
    ]
    manifests = [
        {"runner": "mlx", "format": "safetensors", "digest": blob(b"{}")},
        {"runner": "ggml", "format": "gguf", "digest": "sha256:" + "0" * 64},  # which was not pulled
        {"runner": "llamacpp", "format": "gguf", "digest": blob(json.dumps({"layers": layers}).encode())},
    ]
    tag = store / "manifests-v2/ollama.com/library/gemma4/e2b"
    tag.parent.mkdir(parents=True)
    tag.symlink_to(
        "../../../../blobs/" + blob(json.dumps({"manifests": manifests}).encode()).replace(":", "-")
    )
    write_folder(store, {"manifests/registry.ollama.ai/library/gemma4/e2b": b'{"layers": []}'})  # stale
    assert_serves_whole("ollama:gemma4:e2b")


@pytest.mark.parametrize(
    "files",
    [
        ("m-it-Q8_0.gguf", "mmproj-m-it-BF16.gguf", "mtp-m-it-Q8_0.gguf"),
        ("m-it-MXFP4_MOE.gguf", "mmproj-F16.gguf", "MTP/m-it-Q8_0-MTP.gguf"),
        ("BF16/m-it-BF16.gguf", "mmproj-F16.gguf", "mtp-m-it.gguf"),
    ],
)
def test_a_folder_gives_them_too(parts, tmp_path, files):
    others = dict.fromkeys(["dflash-m-it-Q8_0.gguf", "eagle3-m-it.gguf", "imatrix_unsloth.gguf"], b"")
    folder = write_folder(tmp_path / "m", dict(zip(files, parts.values(), strict=True)) | others)
    for plan in (planned(folder), planned(folder / files[0])):
        assert [each.source for each in (plan, plan.towers["images"], plan.draft)] == [
            str(folder / f) for f in files
        ]


def test_a_whole_model_may_have_mtp_in_its_name():
    names = PUBLISHED["whole_models"]["files"]
    assert gguf_models(names) == sorted(names)


def test_what_another_program_left_undownloaded_is_fetched(hub, parts, caplog):
    repo = "ggml-org/gemma-4-E4B-it-GGUF"
    hub.repos[repo] = behind(NAMES[repo], parts)
    huggingface_hub.hf_hub_download(repo, "gemma-4-E4B-it-Q8_0.gguf")
    hub.online = False
    assert describe_choices(planned(repo))["drafter"] == "no: none came with the model"
    assert "Cannot fetch any tower or drafter" in caplog.text
    hub.online = True
    assert planned(repo).draft.source.endswith("mtp-gemma-4-E4B-it-Q8_0.gguf")


def test_another_models_tower_and_drafter_are_not_taken(parts, tmp_path):
    names = ["gemma-a-Q8_0.gguf", "gemma-b-Q8_0.gguf", "mmproj-F16.gguf", "mtp-gemma-b.gguf"]
    folder = write_folder(tmp_path / "m", behind(names, parts))
    with pytest.raises(ModelError, match=r"gemma-a-Q8_0\.gguf, gemma-b-Q8_0\.gguf$"):
        planned(folder)
    choices = describe_choices(planned(folder / names[0]))
    assert choices["images"].endswith("name it with --mmproj: mmproj-F16.gguf")
    assert choices["drafter"] == "no: none came with the model"


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: b"<html>", lambda data: b""])
def test_a_drafter_that_cannot_be_read_costs_a_warning(parts, tmp_path, damage):
    files = {"m.gguf": parts["model"], "mtp-m.gguf": damage(parts["draft"])}
    warning = planned(write_folder(tmp_path / "m", files)).draft.warning
    assert warning.startswith("Serving without the drafter") and "mtp-m.gguf" in warning


def test_so_does_one_whose_weights_are_not_finite(parts, tiny_model, tmp_path, caplog):
    def spoil(tensors):
        values, kind = tensors["blk.0.ffn_up.weight"]
        return tensors | {"blk.0.ffn_up.weight": (values * float("nan"), kind)}

    folder = write_folder(tmp_path / "m", {"m.gguf": parts["model"]})
    write_converted(ASSISTANT, tiny_model(ASSISTANT), folder / "mtp-m.gguf", spoil)
    assert run(Engine.load(folder, **SMALL), Request("a", (2, 7), 3, ignore_eos=True))[0].tokens
    assert "Serving without the drafter" in caplog.text


def test_plan_names_the_files_and_no_drafter_leaves_one_out(parts, tmp_path, capsys):
    folder = write_folder(tmp_path / "m", behind(NAMES["unsloth/gemma-4-31B-it-GGUF"], parts))
    command = ["plan", "--model", str(folder), "--cores", "8", "--ram", "16GiB"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in NAMES["unsloth/gemma-4-31B-it-GGUF"])
    assert main([*command, "--no-drafter"]) == 0
    printed = capsys.readouterr().out
    assert "mtp-" not in printed and "--no-drafter" in printed
