"""Ollama's store. The keys and layers are those that `ollama create` writes."""

import hashlib
import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Quant

from deployments.settings import ModelSettings
from gemma_engine import ModelError
from gemma_engine.loading import fetch, load_weights, open_checkpoint
from gemma_engine.loading.packing.updates import pack_adapters
from gemma_engine.text import Message
from gemma_engine.types import Sampling
from tests.gemma_engine.loading.writers import VOCAB, hf_settings, write_gguf, write_hf
from tests.tiny_adapters import write_gguf_adapter, write_tiny_adapter

PIECES = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    "<start_of_turn>",
    "<end_of_turn>",
    "ab",
    *map(chr, range(VOCAB - 7)),
]
LEFT_OUT = ("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.scaling.type", "rope.scaling.factor")
KEYS = {
    **{f"gemma3.{key}": None for key in LEFT_OUT},
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [3] * 6 + [1] * (VOCAB - 6),
    "tokenizer.ggml.merges": ["a b"],
}


@pytest.fixture
def create(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))

    def create(place, **blobs):
        manifest, layers = store / "manifests" / place, []
        for folder in (manifest.parent, store / "blobs"):
            folder.mkdir(parents=True, exist_ok=True)
        for kind, data in blobs.items():
            digest = hashlib.sha256(data).hexdigest()
            (store / "blobs" / f"sha256-{digest}").write_bytes(data)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return str(manifest)

    return create


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        (
            {"gemma3.vision.block_count": 27, "gemma3.context_length": 131_072},
            {"rope_theta": 1e6, "max_position_embeddings": 131_072},
        ),
        (
            {
                "gemma3.rope.global.freq_base": 5e5,
                "gemma3.rope.local.freq_base": 2e4,
                "gemma3.final_logit_softcapping": 30.0,
            },
            {"rope_local_base_freq": 2e4, "rope_scaling": None},
        ),
        (
            {"gemma3.rope.freq_base": 5e5, "gemma3.rope.local.freq_base": 2e4},
            {"rope_local_base_freq": 2e4, "rope_scaling": None},
        ),
    ],
)
def test_its_gemma_is_the_model_that_it_was_made_from(create, tmp_path, keys, settings):
    vision = dict.fromkeys(
        ("v.blk.0.attn_q.weight", "mm.mm_soft_emb_norm.weight"), (np.ones(8, np.float32), Quant.F32)
    )
    create(
        "registry.ollama.ai/library/gemma3/4b",
        model=write_gguf(tmp_path / "m", keys=KEYS | keys, raw=vision).read_bytes(),
    )
    ours = open_checkpoint(fetch("ollama:gemma3:4b"))
    original = open_checkpoint(str(write_hf(tmp_path / "hf", settings=hf_settings("gemma3") | settings)))
    assert ours.config == original.config
    assert load_weights(ours, "auto").digest == load_weights(original, "auto").digest
    assert ours.tokenizer.encode("<bos>abb") == [2, 6, PIECES.index("b")]


def test_a_modelfile_is_applied_or_warned_of(create, tmp_path, caplog):
    model, parameters = (
        write_gguf(tmp_path / "m", keys=KEYS).read_bytes(),
        {"temperature": 0.2, "stop": ["<start_of_turn>"]},
    )
    usual = b"<start_of_turn>user\n{{ .Prompt }}<end_of_turn>"
    checkpoint = open_checkpoint(
        create("h/a/b/c", model=model, system=b"Arr.", template=usual, params=json.dumps(parameters).encode())
    )
    assert (checkpoint.sampling, checkpoint.stop_tokens) == (Sampling(0.2, 64, 0.95), {1, 4, 106})
    for given, used in (([], "Arr."), ([Message("system", "No.")], "No.")):
        prompt = checkpoint.tokenizer.decode(
            checkpoint.tokenizer.encode_chat([*given, Message("user", "Hi")])
        )
        assert prompt.startswith(f"<bos><start_of_turn>user\n{used}\n\nHi<end_of_turn>")
    assert not caplog.text
    _ = open_checkpoint(
        create("h/a/b/d", model=model, template=b"### {{ .Prompt }}", params=b'{"stop": ["###"]}')
    ).tokenizer
    assert "TEMPLATE is not applied" in caplog.text
    assert "['###'] are not applied" in caplog.text


def test_its_adapter_is_applied(create, tmp_path):
    base = write_hf(tmp_path / "hf", "llama")
    adapter = write_gguf_adapter(tmp_path / "a", write_tiny_adapter("llama", tmp_path / "peft", base))
    manifest = create(
        "h/a/b/c", model=write_gguf(tmp_path / "m", "llama").read_bytes(), adapter=adapter.read_bytes()
    )
    ours, original = (open_checkpoint(str(each)) for each in (manifest, tmp_path / "peft"))
    assert len(set(pack_adapters([ours, original]).digests)) == 1


def test_names_are_those_that_ollama_lists(create):
    with pytest.raises(ModelError, match="No models of Ollama's can be read in"):
        fetch("ollama:gemma3")
    places = {
        "gemma3": "registry.ollama.ai/library/gemma3/latest",
        "gemma3:4B": "registry.ollama.ai/library/gemma3/4b",
        "me/gemma3": "registry.ollama.ai/me/gemma3/latest",
        "hf.co/me/gemma3:Q8_0": "hf.co/me/gemma3/Q8_0",
    }
    manifests = [create(place) for place in places.values()]
    assert [fetch(f"ollama:{name}") for name in places] == manifests
    assert ModelSettings(model="ollama:gemma3:4b").served_name == "gemma3:4b"
    with pytest.raises(
        ModelError, match=r"`ollama pull gemma3:1b`, or choose among: gemma3:4b, gemma3:latest, hf\.co"
    ):
        fetch("ollama:gemma3:1b")
    with pytest.raises(ModelError, match="cloud or MLX"):
        open_checkpoint(manifests[0])
