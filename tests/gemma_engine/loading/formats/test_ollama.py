"""Ollama's store. The keys and layers are those that `ollama create` writes."""

import json
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Quant

from deployments.settings import ModelSettings
from gemma_engine import ModelError
from gemma_engine.loading import fetch, load_weights, open_checkpoint
from gemma_engine.loading.packing.loras import pack_adapter
from gemma_engine.models import FAMILIES
from gemma_engine.text import Message
from gemma_engine.types import Defaults, Penalties, Sampling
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


@pytest.fixture
def with_modelfile(create, tmp_path):
    model = write_gguf(tmp_path / "m", keys=KEYS).read_bytes()

    def opened(**parts):
        blobs = {
            kind: each if isinstance(each, bytes) else json.dumps(each).encode()
            for kind, each in parts.items()
        }
        return open_checkpoint(create("h/a/b/c", model=model, **blobs))

    return opened


def test_a_modelfiles_parameters_apply(with_modelfile):
    sampling = {"temperature": 0.2, "min_p": 0.05, "seed": 3, "num_predict": 50, "num_ctx": 4096}
    penalties = {"repeat_penalty": 1.3, "presence_penalty": 1.5, "frequency_penalty": 0.25}
    checkpoint = with_modelfile(params=sampling | penalties | {"stop": ["<start_of_turn>", "###", "ab"]})
    assert checkpoint.stop_tokens == {1, 4, 106}
    assert checkpoint.defaults == Defaults(
        Sampling(0.2, 64, 0.95, 0.05), Penalties(1.5, 0.25, 1.3, window=64), ("###", "ab"), 50, 3
    )


@pytest.mark.parametrize(
    ("parameters", "penalties"),
    [
        ({"repeat_penalty": 1.1, "repeat_last_n": 256}, Penalties(repetition=1.1, window=256)),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, Penalties(repetition=1.1, window=sys.maxsize)),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, Penalties()),
        ({"repeat_penalty": 1}, Penalties()),
    ],
)
def test_penalties_look_back_as_far_as_in_ollama(with_modelfile, parameters, penalties):
    assert with_modelfile(params=parameters).defaults.penalties == penalties


def test_the_vocabulary_is_built_once(with_modelfile, monkeypatch):
    family = FAMILIES["gemma3"]
    monkeypatch.setattr(family, "tokenizer_from_gguf", build := Mock(wraps=family.tokenizer_from_gguf))
    assert with_modelfile(template=b"{{ .Prompt }}", params={"stop": ["<end_of_turn>"]}).tokenizer
    assert build.call_count == 1


def test_a_modelfiles_system_and_messages_start_every_chat(with_modelfile):
    examples = [{"role": "user", "content": "Up?"}, {"role": "assistant", "content": "Aye."}]
    tokenizer = with_modelfile(system=b"Arr.", messages=examples).tokenizer
    for given, used in (([], "Arr."), ([Message("system", "No.")], "No.")):
        assert tokenizer.decode(tokenizer.encode_chat([*given, Message("user", "Hi")])) == (
            f"<bos><start_of_turn>user\n{used}\n\nUp?<end_of_turn>\n<start_of_turn>model\nAye.<end_of_turn>\n"
            "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
        )


TURN = b"<start_of_turn>user\n%s<end_of_turn>\n<start_of_turn>model\n{{ .Response }}<end_of_turn>\n"


@pytest.mark.parametrize(
    "template",
    [
        b"{{ .Prompt }}",
        b"{{- .System }}\r\n{{ .Prompt }}\r\n",
        TURN % b"{{ if .System }}{{ .System }} {{ end }}{{ .Prompt }}",
        b"{{ if .Tools }}Tools: {{ .Tools }}{{ end }}{{ range .Messages }}%s{{ end }}"
        % TURN
        % b"{{ .Content }}",
    ],
)
def test_a_template_of_the_files_own_format_is_accepted(with_modelfile, template):
    assert with_modelfile(template=template).tokenizer.digest == with_modelfile().tokenizer.digest


@pytest.mark.parametrize(
    ("template", "difference"),
    [
        (b"### Instruction: {{ .Prompt }}\n### Response:", "lacks '<end_of_turn>'"),
        (TURN.replace(b"model", b"assistant") % b"{{ .Prompt }}", "lacks 'model'"),
        (TURN % b"Translate: {{ .Prompt }}", "adds 'Translate:'"),
    ],
)
def test_another_template_is_refused_with_the_choices(with_modelfile, template, difference):
    with pytest.raises(
        ModelError, match=f"{difference}.*ollama create.*--model .*blobs.*--chat-template-file"
    ):
        with_modelfile(template=template)


def test_its_adapter_is_applied(create, tmp_path):
    base = write_hf(tmp_path / "hf", "llama")
    adapter = write_gguf_adapter(tmp_path / "a", write_tiny_adapter("llama", tmp_path / "peft", base))
    manifest = create(
        "h/a/b/c", model=write_gguf(tmp_path / "m", "llama").read_bytes(), adapter=adapter.read_bytes()
    )
    ours, original = (open_checkpoint(str(each)) for each in (manifest, tmp_path / "peft"))
    assert pack_adapter(ours).digest == pack_adapter(original).digest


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
