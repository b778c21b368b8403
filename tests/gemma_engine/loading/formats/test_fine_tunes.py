"""What training and converting leave in a model's files. It is read as transformers would, or refused."""

import json

import numpy as np
import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from gemma_engine.errors import ModelError
from gemma_engine.loading import open_checkpoint
from gemma_engine.models import FAMILIES, PRESETS
from gemma_engine.models.common import GgufHeader
from tests.gemma_engine.loading.writers import (
    WIDTH,
    add_preset,
    hf_settings,
    tiny_weights,
    write_gguf,
    write_hf,
    write_orbax,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BASE_TOKENS = 262_144


def name_of_head(folder):
    tensors = open_checkpoint(str(folder)).tensors
    return tensors.get("head", tensors["embedding"])[0].name


@pytest.mark.parametrize(("changed_row", "used"), [(None, EMBEDDING), (0, HEAD), (2499, HEAD)])
def test_a_stored_head_is_used_if_it_differs_though_the_config_says_tied(tmp_path, changed_row, used):
    weights = tiny_weights("gemma3", vocab=2500)
    weights[HEAD] = weights[EMBEDDING].copy()
    if changed_row is not None:
        weights[HEAD][changed_row, 3] += 1
    assert (
        name_of_head(
            write_hf(tmp_path, weights=weights, settings=hf_settings("gemma3") | {"vocab_size": 2500})
        )
        == used
    )


def test_a_tied_pair_may_be_stored_as_the_head_alone(tmp_path):
    weights = tiny_weights("gemma3")
    weights[HEAD] = weights.pop(EMBEDDING)
    assert name_of_head(write_hf(tmp_path, weights=weights)) == HEAD


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True)])
@pytest.mark.parametrize("has_head", [False, True])
def test_where_the_two_configs_disagree_the_tensors_decide(tmp_path, outer, inner, has_head):
    weights = tiny_weights("gemma3")
    weights |= {HEAD: -weights[EMBEDDING]} if has_head else {}
    text = hf_settings("gemma3") | {"tie_word_embeddings": inner}
    settings = {"model_type": "gemma3", "tie_word_embeddings": outer, "text_config": text}
    assert name_of_head(write_hf(tmp_path, weights=weights, settings=settings)) == (
        HEAD if has_head else EMBEDDING
    )


def test_one_tensor_under_two_names_is_refused(tmp_path):
    weights = tiny_weights("gemma3") | {"language_model.model.norm.weight": np.ones(WIDTH)}
    with pytest.raises(ModelError, match=r"holds both .*norm\.weight and"):
        open_checkpoint(str(write_hf(tmp_path, weights=weights)))


@pytest.mark.parametrize("nested", [False, True])
def test_an_orbax_tensor_outside_the_layers_is_refused(tmp_path, monkeypatch, nested):
    add_preset(monkeypatch, "tiny", open_checkpoint(str(write_hf(tmp_path / "hf"))).config)
    folder = write_orbax(tmp_path / "orbax", nested, more={"reward_head": {"w": np.ones((WIDTH, 1))}})
    with pytest.raises(ModelError, match="the tensor reward_head"):
        open_checkpoint(str(folder))


def test_rope_keys_of_a_gguf_that_change_the_arithmetic(tmp_path):
    old = write_gguf(tmp_path / "old.gguf", "qwen3", keys={"qwen3.rope.scale_linear": 4.0})
    assert open_checkpoint(str(old)).config.layers[0].rope.divisors == (4.0,)
    scaled = write_gguf(tmp_path / "scaled.gguf", "qwen3", keys={"qwen3.rope.scaling.attn_factor": 1.2})
    with pytest.raises(ModelError, match="RoPE that scales attention"):
        open_checkpoint(str(scaled))


def test_gemma_1b_has_its_own_window_whatever_a_gguf_says(caplog):
    settings = {
        "block_count": 26,
        "embedding_length": 1152,
        "feed_forward_length": 6912,
        "context_length": 32768,
        "attention.head_count": 4,
        "attention.head_count_kv": 1,
        "attention.key_length": 256,
        "attention.sliding_window": 1024,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    header = GgufHeader(settings, embedding_rows=BASE_TOKENS, has_head=False)
    assert FAMILIES["gemma3"].config_from_gguf(header) == PRESETS["1b"].config
    assert "window of 1024" in caplog.text


@pytest.fixture
def gemma_with(tmp_path, test_models):
    """Gemma's tokenizer.model and its 64 spare rows. The tokenizer.json has `added`, and no merges."""
    proto = (test_models / "gemma-3-270m-hf" / "tokenizer.model").read_bytes()
    pieces = [entry.piece for entry in ModelProto.FromString(proto).pieces]

    def write(added):
        rows = BASE_TOKENS + 64
        write_hf(
            tmp_path,
            weights=tiny_weights("gemma3", rows),
            settings=hf_settings("gemma3") | {"vocab_size": rows},
        )
        (tmp_path / "tokenizer.model").write_bytes(proto)
        added = {
            2: "<bos>",
            105: "<start_of_turn>",
            106: "<end_of_turn>",
            BASE_TOKENS: "<image_soft_token>",
        } | added
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        vocab = {piece: token for token, piece in (dict(enumerate(pieces)) | added).items()}
        tokenizer = {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": piece, **flags} for token, piece in sorted(added.items())
            ],
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
        return tmp_path

    return write


def test_a_stock_gemma_keeps_its_vocabulary_and_its_tokenizer_model(gemma_with, test_models):
    checkpoint = open_checkpoint(str(gemma_with({})))
    assert checkpoint.config.vocab_size == BASE_TOKENS
    assert (
        checkpoint.tokenizer.digest == open_checkpoint(str(test_models / "gemma-3-270m-hf")).tokenizer.digest
    )


@pytest.mark.parametrize(("token", "vocab_size"), [(BASE_TOKENS + 1, BASE_TOKENS + 2), (7, BASE_TOKENS)])
def test_an_added_or_renamed_token_is_read_written_and_may_end_a_reply(gemma_with, token, vocab_size):
    folder = gemma_with({token: "<|done|>"})
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|done|>"}))
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.config.vocab_size == vocab_size
    assert list(checkpoint.tokenizer.encode("<|done|>")) == [token]
    assert checkpoint.tokenizer.token_bytes(token) == b"<|done|>"
    assert checkpoint.stop_tokens == {1, 106, token}


def test_added_tokens_that_no_tokenizer_file_has_are_refused(gemma_with):
    folder = gemma_with({})
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text(json.dumps({"<|done|>": BASE_TOKENS + 1}))
    with pytest.raises(ModelError, match=r"lacks the added token '<\|done\|>'.*tokenizer\.json"):
        _ = open_checkpoint(str(folder)).tokenizer
