"""Adapters' files: each is read as its own library reads it, or refused by name."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma_engine import ModelError
from gemma_engine.loading import open_adapters, open_checkpoint
from gemma_engine.loading.memory_plan import plan_memory
from gemma_engine.loading.packing.loras import join_adapters, pack_adapter
from gemma_engine.types import EngineOptions
from tests.tiny_adapters import WEIGHTS, write_gguf_adapter
from tests.tiny_embedders import write_tiny_embedder

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def base(tiny_model):
    return open_checkpoint(str(tiny_model("llama3")))


def opened(place, base):
    return open_adapters({"a": place}, base)["a"]


def digest(adapter):
    return pack_adapter(adapter).digest


def change_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / WEIGHTS)


def test_a_gguf_adapter_is_the_one_that_it_was_converted_from(base, tiny_adapter, tmp_path):
    folder = tiny_adapter("llama")
    file = write_gguf_adapter(tmp_path / "lora.gguf", folder)
    assert digest(opened(file, base)) == digest(opened(tmp_path, base)) == digest(opened(folder, base))
    unscaled = opened(write_gguf_adapter(tmp_path / "other.gguf", folder, alpha=0), base)
    assert {lora.scale for lora in unscaled.loras.values()} == {1}
    with pytest.raises(ModelError, match=r"is an adapter\. Give its base as --model"):
        open_checkpoint(str(file))
    with pytest.raises(ModelError, match=r"an adapter for qwen3, but .* is llama"):
        opened(write_gguf_adapter(tmp_path / "qwen.gguf", folder, "qwen3"), base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3 in place of LoRA"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base .*pissa"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"target_parameters": ["experts.down_proj"]}, "on experts"),
        ({"task_type": "SEQ_CLS"}, "the task SEQ_CLS"),
    ],
)
def test_other_methods_are_refused_by_name(base, tiny_adapter, changes, message):
    folder = tiny_adapter("llama", **changes)
    for attempt in (lambda: opened(folder, base), lambda: open_checkpoint(str(folder))):
        with pytest.raises(ModelError, match=f"{message}.*Merge it"):
            attempt()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "lora_B.weight' is missing"),
        (
            {f"{QUERY}.lora_B.weight": np.ones((64, 8), np.float32)},
            "the model that the adapter was trained on",
        ),
        ({f"{QUERY}.lora_A.weight": np.full((8, 192), np.nan, np.float32)}, "lora_A.weight holds .* NaN"),
        ({f"{QUERY}.lora_magnitude_vector": np.ones(192, np.float32)}, "lora_magnitude_vector"),
        (
            {
                f"base_model.model.model.layers.3.mlp.up_proj.lora_{half}.weight": np.ones((8, 8), np.float32)
                for half in "AB"
            },
            "updates layers.3.mlp.up_proj.weight, which is not among",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused(base, tiny_adapter, changes, message):
    change_tensors(folder := tiny_adapter("llama"), changes)
    for attempt in (lambda: opened(folder, base), lambda: open_checkpoint(str(folder))):
        with pytest.raises(ModelError, match=message):
            digest(attempt())


@pytest.mark.parametrize("name", ["trained-head", "on-the-head", "trained-tokens"])
def test_one_that_changes_whole_tensors_must_be_served_alone(base, tiny_adapter, name):
    with pytest.raises(ModelError, match=r"has its own (lm_head|embed_tokens|layers).* --model /"):
        opened(tiny_adapter(name, "llama3"), base)


def test_a_copy_of_the_tokenizer_is_harmless_but_a_renamed_token_is_not(base, tiny_model, tiny_adapter):
    folder, text = tiny_adapter("llama"), (tiny_model("llama3") / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text)
    assert opened(folder, base).tokenizer is base.tokenizer
    (folder / "tokenizer.json").write_text(text.replace("<|end_header_id|>", "<|mine|>"))
    with pytest.raises(ModelError, match=r"its own token '<\|mine\|>'"):
        opened(folder, base)
    assert open_checkpoint(str(folder)).tokenizer.encode("<|mine|>") == [3]


def test_what_is_no_adapter_or_has_no_base_is_explained(base, tiny_adapter, tmp_path):
    folder = tiny_adapter("llama", base_model_name_or_path="/content/gone")
    with pytest.raises(ModelError, match=r"an adapter for '/content/gone'.*base_model_name_or_path"):
        open_checkpoint(str(folder))
    with pytest.raises(ModelError, match="holds no adapter"):
        opened(base.source, base)
    with pytest.raises(ModelError, match="only part of a model"):
        opened(folder / WEIGHTS, base)
    with pytest.raises(ModelError, match="has an adapter already"):
        opened(folder, opened(folder, base))
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(ModelError, match="save the adapter as safetensors"):
        opened(folder, base)


def test_weights_far_outside_float16s_range_lose_nothing(base, tiny_adapter):
    folder = tiny_adapter("llama")
    before = pack_adapter(opened(folder, base)).digest
    change_tensors(
        folder,
        {
            name: np.ldexp(each, 40 if "lora_A" in name else -40)
            for name, each in load_file(folder / WEIGHTS).items()
        },
    )
    assert pack_adapter(opened(folder, base)).digest == before


def test_merging_adds_each_update(base, tiny_adapter):
    tensors = load_file((folder := tiny_adapter("llama")) / WEIGHTS)
    update = tensors[f"{QUERY}.lora_B.weight"] @ tensors[f"{QUERY}.lora_A.weight"] * 4 / 8
    merged = open_checkpoint(str(folder)).merged().tensors["query"][0].read(slice(16, 48))
    np.testing.assert_allclose(merged, (base.tensors["query"][0].read() + update)[16:48], atol=1e-6)


def test_the_memory_plan_counts_adapters(base, tiny_adapter):
    adapter = opened(tiny_adapter("llama"), base)
    loras = join_adapters(adapter.architecture, {0: pack_adapter(adapter)})
    packed = sum(each.down.nbytes + each.up.nbytes for each in loras.values())
    without, with_two = (plan_memory(base, EngineOptions(), adapters=[adapter] * count) for count in (0, 2))
    assert with_two.total_bytes - without.total_bytes == 2 * packed


def test_an_embedders_adapter_is_not_served_as_a_model_that_writes(tiny_adapter, tmp_path):
    embedder = write_tiny_embedder("embedding-gemma", tmp_path / "base")
    folder = tiny_adapter("plain", base_model_name_or_path=str(embedder), task_type=None)
    with pytest.raises(ModelError, match=r"an adapter for the embedder or reranker .*merge_and_unload"):
        open_checkpoint(str(folder))
