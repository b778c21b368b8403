"""Faults are planted in the served path of real Gemma, cut down to its first six layers to be quick."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma_engine.core import loaded_model
from gemma_engine.diagnosis import diagnose, stages
from gemma_engine.diagnosis.served import OPTIONS
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.layers import decoder
from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.packing.panels import scales_of
from gemma_engine.models.gemma3 import Gemma3
from gemma_engine.ops.native import NativeOps
from gemma_engine.types import EngineOptions, Rope
from serve_app.cli import main
from serve_app.cli.diagnose import SAMPLE


@pytest.fixture(scope="module")
def short_gemma(test_models, tmp_path_factory):
    source, folder = test_models / "gemma-3-270m-hf", tmp_path_factory.mktemp("short")
    tensors = load_file(source / "model.safetensors")
    kept = {name: t for name, t in tensors.items() if ".layers." not in name or int(name.split(".")[2]) < 6}
    save_file(kept, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": 6}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.model").symlink_to(source / "tokenizer.model")
    return folder


def diagnosed(capsys, model, *flags):
    """The exit status, and what was printed."""
    try:
        status = main(["diagnose", "--model", str(model), *flags])
    except SystemExit as stop:
        status = stop.code
    return status, capsys.readouterr().out


def first_off(capsys, model, precision):
    status, printed = diagnosed(capsys, model, "--precision", precision, "--json")
    off = (report := json.loads(printed))["first_off"]
    assert status == (1 if off or report["is_misread"] else 0)
    return off and (off["stage"], off["layer"])


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("gemma-27b-like", "q8"),
        ("llama3", "q4"),
        ("qwen3", "bf16"),
        ("qwen3", "int8"),
        ("gemma-e2b-like", "q8"),
        ("gemma-26b-like", "bf16"),
    ],
)
def test_tiny_models_pass(capsys, tiny_model, name, precision):
    assert first_off(capsys, tiny_model(name), precision) is None


def test_qwen3_5_passes_unless_its_recurrence_is_wrong(capsys, hybrid_model, monkeypatch):
    assert first_off(capsys, hybrid_model, "q8") is None
    recur = NativeOps.recur
    monkeypatch.setattr(
        NativeOps, "recur", lambda *a, spec, eps: recur(*a, spec=replace(spec, is_tiled=True), eps=eps)
    )
    assert first_off(capsys, hybrid_model, "q8") == ("prefill", 0)


def test_a_fault_in_the_bf16_dots_alone_is_found_in_its_layer(capsys, tiny_model, monkeypatch):
    mlp = NativeOps.gated_mlp
    monkeypatch.setattr(
        NativeOps, "gated_mlp", lambda ops, *a, **k: mlp(ops, *a, **k) * (1.5 if ops._bf16_dots else 1)
    )
    assert first_off(capsys, tiny_model("qwen3"), "bf16") == ("prefill", 0)


def test_a_chaotic_gemma_4_passes_and_a_fault_in_it_is_still_found(tiny_model, tmp_path, monkeypatch):
    """With sharper attention, rounding costs nearly as much as it is reported to in the tuned 31B."""
    folder = shutil.copytree(tiny_model("gemma-12b-like", is_soft=True), tmp_path / "sharp")
    tensors = load_file(folder / "model.safetensors")
    sharper = {name: (each * 40).astype(each.dtype) for name, each in tensors.items() if "q_norm" in name}
    save_file(tensors | sharper, folder / "model.safetensors")
    report = diagnose(str(folder), EngineOptions(precision="q8"), SAMPLE)
    assert report.first_off is None
    assert report.kl_divergence > 0.05

    wrong_global_rope_base(monkeypatch)
    assert diagnose(str(folder), EngineOptions(precision="q8"), SAMPLE).first_off.stage == "prefill"


def test_the_text_is_scored_as_a_reply(tiny_model):
    tokenizer = open_checkpoint(str(tiny_model("gemma-e2b-like"))).tokenizer
    opening, own = stages._in_a_reply(tokenizer, "Tides.", 256)
    assert tokenizer.decode([*opening, *own]).endswith("<turn|>\n<|turn>model\nTides.")


@pytest.mark.slow
def test_the_table_names_every_stage(capsys, short_gemma):
    status, table = diagnosed(capsys, short_gemma, "--precision", "q4")
    assert table.count("layer 5") == 7
    assert status == 1 and "A trained one gets over 80%" in table  # which one of six layers is not
    assert table.endswith("is right at every stage.\n")


@pytest.mark.slow
def test_a_trained_model_copies_a_passage_unless_it_is_misread(test_models, monkeypatch):
    def copied():
        return stages._copied(loaded_model.load_model(source, OPTIONS.replace(max_context=512)), SAMPLE)

    source = str(test_models / "gemma-3-270m-q8_0.gguf")
    assert copied() > 0.9
    monkeypatch.setenv("GEMMA_SERVE_WEIGHT_CACHE_GIB", "0")
    monkeypatch.setattr(Gemma3, "gguf_pairs_rope_rows", True)  # which the oracle would misread alike
    assert copied() < 0.3


def test_experts_in_the_wrong_order_are_blamed(capsys, monkeypatch, tiny_model):
    mix = NativeOps.mix_experts
    monkeypatch.setattr(
        NativeOps,
        "mix_experts",
        lambda ops, x, routes, *a, **k: mix(ops, x, routes._replace(chosen=routes.chosen[:, ::-1]), *a, **k),
    )
    assert first_off(capsys, tiny_model("gemma-26b-like"), "q8") == ("prefill", 0)


def wrong_global_rope_base(patch):
    frequencies = decoder.rope_frequencies
    patch.setattr(decoder, "rope_frequencies", lambda spec: frequencies(replace(spec, rope=Rope(1e4))))


def window_off_by(error, patch):
    attend = NativeOps.self_attention
    patch.setattr(
        NativeOps,
        "self_attention",
        lambda *a, spec, **k: attend(*a, spec=replace(spec, window=spec.window and spec.window + error), **k),
    )


def decode_position_off_by_one(patch):
    make_batch = ModelRunner._batch

    def shifted(*arguments):
        batch = make_batch(*arguments)
        batch.positions[0] -= int(batch.rows == 1)
        return batch

    patch.setattr(ModelRunner, "_batch", shifted)


def one_bad_scale(patch):
    load_weights = loaded_model.load_weights

    def damaged(*arguments):
        weights = load_weights(*arguments)
        down = np.array(weights.arrays["down"])
        scales_of(down[3])[7, 11, 2] *= 1.5
        return replace(weights, arrays=weights.arrays | {"down": down})

    patch.setattr(loaded_model, "load_weights", damaged)


@pytest.mark.parametrize(
    ("plant", "blame"),
    [
        (wrong_global_rope_base, ("prefill", 5)),
        (partial(window_off_by, -1), ("past the window", 0)),
        (partial(window_off_by, +1), ("past the window", 0)),
        (decode_position_off_by_one, ("cached decode", 0)),
        (one_bad_scale, ("weights", 3)),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_blamed_on_its_stage_and_layer(capsys, monkeypatch, short_gemma, plant, blame):
    plant(monkeypatch)
    assert first_off(capsys, short_gemma, "q8") == blame
