"""A tower is the same from every format, is found only where it belongs, and never stops text."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma_engine.errors import ModelError
from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.formats import gguf_names
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.loading.formats.gguf_tower import find_gguf_tower
from gemma_engine.loading.memory_plan import plan_memory
from gemma_engine.loading.packing.weights import load_tower
from gemma_engine.loading.towers import choose_towers
from gemma_engine.models import PRESETS
from gemma_engine.types import EngineOptions
from tests.conversions import write_converted, write_mmproj, write_orbax
from tests.orbax_towers import orbax_tower
from tests.tiny_hearing import HEARING_MODELS
from tests.tiny_towers import TOWERS

GEMMA3, E2B, EXPERTS, DENSE = TOWERS


def identity(tower):
    return replace(tower.config, norm_eps=round(tower.config.norm_eps, 9)), load_tower(tower, "auto").digest


def tower_of(model, sense="images", **options):
    return choose_towers(open_checkpoint(str(model)), EngineOptions(**options))[sense]


@pytest.mark.parametrize("name", TOWERS)
def test_an_mmproj_file_is_the_same_tower(seeing_model, tiny_model, tmp_path, name):
    model = (
        tiny_model(name)
        if name == GEMMA3
        else write_converted(name, tiny_model(name), tmp_path / "m-Q8_0.gguf")
    )
    file = write_mmproj(name, seeing_model(name), tmp_path / "mmproj-m-f16.gguf")
    found = tower_of(model, mmproj=str(file)) if name == GEMMA3 else tower_of(model)
    assert identity(found) == identity(tower_of(seeing_model(name)))


@pytest.mark.parametrize("name", HEARING_MODELS)
def test_one_mmproj_file_holds_both_towers(hearing_model, tiny_model, tmp_path, name):
    model = write_converted(name, tiny_model(name), tmp_path / "m-Q8_0.gguf")
    write_mmproj(name, hearing_model(name), tmp_path / "mmproj-m-f16.gguf")
    for sense in ("images", "audio"):
        assert identity(tower_of(model, sense)) == identity(tower_of(hearing_model(name), sense))


def renaming(pairs):
    def rename(name):
        return re.sub("|".join(map(re.escape, pairs)), lambda match: pairs[match[0]], name)

    return lambda tensors: {rename(name): each for name, each in tensors.items()}


def test_so_are_an_early_one_and_ollamas(seeing_model, tmp_path):
    folder = seeing_model(GEMMA3)
    early = write_mmproj(
        GEMMA3, folder, tmp_path / "a.gguf", renaming({"ffn_up": "ffn_down", "ffn_down": "ffn_up"})
    )
    assert identity(tower_of(folder, mmproj=str(early))) == identity(tower_of(folder))

    names = {
        "_embd": "_embedding",
        "post_ln": "post_layernorm",
        ".ln": ".layer_norm",
        "attn_out": "attn_output",
    }
    names |= {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", "mm.": "mm.mm_"}
    metadata, stored = read_gguf([path := write_mmproj(GEMMA3, folder, tmp_path / "b.gguf", renaming(names))])
    settings = {key.removeprefix("clip."): value for key, value in metadata.items()}
    inside = find_gguf_tower(path, settings, stored, open_checkpoint(str(folder)).config, "images")
    assert identity(inside) == identity(tower_of(folder))


@pytest.mark.parametrize("name", [GEMMA3, E2B, EXPERTS])
def test_so_is_orbaxs(seeing_model, tiny_model, tmp_path, monkeypatch, name):
    """The decoder is Gemma 4's in each case, since only its width matters to the tower."""
    expected, decoder = tower_of(seeing_model(name)), tiny_model(E2B)
    preset = replace(PRESETS["4b"], config=open_checkpoint(str(decoder)).config, tower=expected.config)
    monkeypatch.setitem(PRESETS, "tiny", preset)
    path = write_orbax(decoder, tmp_path / "orbax", orbax_tower(seeing_model(name), expected.config))
    assert identity(tower_of(path)) == identity(expected)


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("gemma-3-4b-it-Q4_K_M", "gemma-3-4b-it-f16 mmproj-model-f16", "mmproj-model-f16"),
        ("gemma-3-4b-it-UD-Q4_K_XL", "gemma-3-4b-it-IQ4_XS mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj-BF16"),
        ("gemma-3-4b-it-q4_0", "mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("Smol-Q8_0", "mmproj-Smol-Q8_0 mmproj-Smol-f16", "mmproj-Smol-f16"),
        ("a.i1-Q6_K", "b.Q8_0 a.mmproj-Q8_0 b.mmproj-f16 mmproj-f16", "a.mmproj-Q8_0"),
        ("Q8_0/big-Q8_0-00001-of-00002", "big-Q4_0 mmproj-F16", "mmproj-F16"),
        ("medgemma-4b-Q8_0", "gemma-3-4b-Q8_0 mmproj-model-f16", None),
        ("medgemma-4b-Q8_0", "mmproj-gemma-3-4b-f16", None),
    ],
)
def test_which_mmproj_belongs_to_a_model(model, others, expected):
    names = [f"{name}.gguf" for name in (model, *others.split())]
    assert gguf_names.choose_tower(names, names[0]) == (expected and f"{expected}.gguf")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors | {"v.more": tensors["v.blk.0.ln1.weight"]}, "uses the tensor v.more"),
        (renaming({"blk.1.attn_k.": "blk.1.attn_x."}), "lacks the tensor v.blk.1.attn_k.weight"),
        (
            lambda tensors: tensors | {"mm.input_projection.weight": (np.zeros((64, 96), np.float32), "F32")},
            "any tower from the same model",
        ),
    ],
)
def test_a_bad_tower_is_an_error_only_if_it_was_asked_for(seeing_model, tiny_model, tmp_path, change, cause):
    model = write_converted(E2B, tiny_model(E2B), tmp_path / "m.gguf")
    file = write_mmproj(E2B, seeing_model(E2B), tmp_path / "mmproj-m.gguf", change)
    assert cause in tower_of(model).warning and str(tmp_path) not in tower_of(model).reason
    with pytest.raises(ModelError, match=cause):
        tower_of(model, mmproj=str(file))


def test_each_file_in_the_others_place_is_named(seeing_model, tiny_model, tmp_path):
    model = write_converted(E2B, tiny_model(E2B), tmp_path / "m.gguf")
    with pytest.raises(ModelError, match="is not an mmproj file"):
        tower_of(model, mmproj=str(model))
    with pytest.raises(ModelError, match="this as --mmproj"):
        tower_of(write_mmproj(E2B, seeing_model(E2B), tmp_path / "tower.gguf"))


def test_the_plan_counts_the_tower_and_leaves_it_out_if_only_text_fits():
    checkpoint, options = open_checkpoint("random:4b"), EngineOptions(precision="bf16", max_context=4096)
    seeing, blind = (plan_memory(checkpoint, options.replace(images=each), 1 << 40) for each in (True, False))
    published = 416_866_032 + 1152 * 2560  # parameters, before heads and the MLP are padded
    assert 1 < (seeing.weight_bytes - blind.weight_bytes) / (2 * published) < 1.05
    tight = plan_memory(checkpoint, options.replace(cache_bytes=blind.cache_bytes), blind.total_bytes)
    assert (tight.total_bytes, tight.towers["images"].reason) == (
        blind.total_bytes,
        "its vision tower does not fit in memory",
    )


@pytest.mark.parametrize("value", [0, 1])
def test_an_adapter_changes_the_tower_only_if_it_was_trained_there(tiny_adapter, seeing_model, value):
    folder = tiny_adapter("per-layer", GEMMA3)
    module = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
    more = {f"{module}.lora_A.weight": np.ones((4, 288)), f"{module}.lora_B.weight": np.full((288, 4), value)}
    file, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file(load_file(file) | {name: np.float32(each) for name, each in more.items()}, file)
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": str(seeing_model(GEMMA3))})
    )
    assert open_checkpoint(str(folder)).changed_towers == (("images",) if value else ())
