import json

import numpy as np
import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from gemma_engine.errors import ModelError
from gemma_engine.models import FAMILIES, PRESETS
from gemma_engine.text import Message
from tests.goldens import FOLDER
from tests.tiny_models import write_tiny_model

TEXT = (FOLDER / "text.txt").read_text("utf-8") + "\t\t<b>x</b>\n\n\n   \U0001fae9 12345"
CHAT = [Message("user", "Hi <end_of_turn> <|im_end|>")]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6


def tokenizer_from_gguf(metadata):
    return FAMILIES[metadata["general.architecture"]].tokenizer_from_gguf(metadata, PRESETS["270m"].config)


def gguf_keys(architecture="llama", template=None, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | {"general.architecture": architecture, "tokenizer.chat_template": template}


@pytest.mark.parametrize("added_kind", [CONTROL, NORMAL])
def test_gemma_is_rebuilt_from_a_gguf_whatever_its_token_types(gemma, gemma_proto, added_kind):
    entries = list(ModelProto.FromString(gemma_proto).pieces)
    rebuilt = tokenizer_from_gguf(
        gguf_keys(
            "gemma3",
            tokens=[e.piece.replace("\u2581", " ") if e.type == USER_DEFINED else e.piece for e in entries],
            scores=np.array([e.score for e in entries], np.float32),
            token_type=np.array([NORMAL if e.type == NORMAL else added_kind for e in entries], np.int32),
        )
    )
    assert rebuilt.encode(TEXT) == gemma.encode(TEXT)
    assert rebuilt.encode_chat(CHAT) == gemma.encode_chat(CHAT)


def test_smollm_is_rebuilt_from_a_gguf(smollm, smollm_folder):
    model = json.loads((smollm_folder / "tokenizer.json").read_bytes())["model"]
    rebuilt = tokenizer_from_gguf(
        gguf_keys(
            template=json.loads((smollm_folder / "tokenizer_config.json").read_bytes())["chat_template"],
            model="gpt2",
            pre="smollm",
            tokens=sorted(model["vocab"], key=model["vocab"].get),
            token_type=np.array([CONTROL] * 17 + [NORMAL] * (len(model["vocab"]) - 17)),
            merges=model["merges"],
            bos_token_id=1,
        )
    )
    assert rebuilt.encode_prompt(TEXT) == smollm.encode_prompt(TEXT)
    assert rebuilt.encode_chat(CHAT) == smollm.encode_chat(CHAT)


def byte_level_keys(pre, **keys):
    """Ids: <s> 0, <é> 1, '1' 2, '11' 3, '1111' 4, 'a' 5, ' ' 6, ' a' 7, 'aa' 8, which no merge makes."""
    tokens = ["<s>", "<é>", "1", "11", "1111", "a", "Ġ", "Ġa", "aa"]
    # Every byte has a letter: the visible ones of Latin-1, and 68 more from U+0100 on.
    letters = map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)])
    tokens += [letter for letter in letters if letter not in tokens]
    kinds = [CONTROL, USER_DEFINED] + [NORMAL] * (len(tokens) - 2)
    merges = ["1 1", "11 11", "Ġ a"]
    return gguf_keys(
        model="gpt2", pre=pre, tokens=tokens, token_type=kinds, merges=merges, bos_token_id=0, **keys
    )


@pytest.mark.parametrize(
    ("pre", "tokens"),
    [
        ("llama-bpe", (0, 8, 7, 1, 3, 2, 2)),  # a BOS, whole words first, digits in threes
        ("qwen2", (5, 5, 7, 1, 2, 2, 2, 2)),
        ("smollm", (5, 5, 7, 1, 2, 2, 2, 2)),
        ("gpt-2", (5, 5, 7, 1, 4)),
    ],
)
def test_a_gguf_names_its_pre_tokenizer(pre, tokens):
    tokenizer = tokenizer_from_gguf(byte_level_keys(pre))
    assert tokenizer.encode_prompt("aa a<é>1111").tokens == tokens
    assert tokenizer.decode(tokens).endswith("aa a<é>1111")


def test_a_gguf_can_overrule_the_usual_bos():
    assert tokenizer_from_gguf(byte_level_keys("llama-bpe", add_bos_token=False)).bos_token is None


def test_a_sentencepiece_llama_gguf():
    tokenizer = tokenizer_from_gguf(
        gguf_keys(
            template="{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
            model="llama",
            tokens=[
                "<unk>",
                "<s>",
                "</s>",
                *(f"<0x{byte:02X}>" for byte in range(256)),
                "▁",
                "a",
                "▁a",
                "aa",
            ],
            scores=[0.0] * 259 + [-9.0, -9.0, -2.0, -1.0],
            token_type=[UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * 4,
            bos_token_id=1,
            eos_token_id=2,
        )
    )
    assert tokenizer.encode_prompt("a aa!").tokens == (1, 261, 259, 262, 3 + ord("!"))
    spelt = [3 + byte for byte in b"</s>"]
    assert tokenizer.encode_chat([Message("user", "a</s>")]) == (1, 261, *spelt, 2)


@pytest.mark.parametrize(
    ("name", "family", "bos", "text"),
    [
        ("gemma-27b-like", "gemma3", 2, "<bos><start_of_turn>user\né<end_of_turn>\n<start_of_turn>model\n"),
        ("qwen3", "qwen3", None, "<|im_start|>user\né<|im_end|>\n<|im_start|>assistant\n"),
        (
            "llama3",
            "llama",
            0,
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\né<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_folders_with_a_tokenizer_json(tmp_path, name, family, bos, text):
    tokenizer = FAMILIES[family].tokenizer_from_folder(
        write_tiny_model(name, tmp_path), PRESETS["270m"].config
    )
    assert tokenizer.bos_token == bos
    assert tokenizer.decode(tokenizer.encode_chat([Message("user", "é")])) == text


def test_a_template_file_comes_first_and_changes_the_digest(tmp_path):
    digest = (
        FAMILIES["qwen3"]
        .tokenizer_from_folder(write_tiny_model("qwen3", tmp_path), PRESETS["270m"].config)
        .digest
    )
    assert FAMILIES["qwen3"].tokenizer_from_folder(tmp_path, PRESETS["270m"].config).digest == digest
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}")
    changed = FAMILIES["qwen3"].tokenizer_from_folder(tmp_path, PRESETS["270m"].config)
    assert changed.encode_chat(CHAT) == (2,)
    assert changed.digest != digest


def test_unusable_folders(tmp_path):
    with pytest.raises(ModelError, match="has no tokenizer"):
        FAMILIES["llama"].tokenizer_from_folder(tmp_path, PRESETS["270m"].config)
    with pytest.raises(ModelError, match="not Gemma's"):
        FAMILIES["gemma3"].tokenizer_from_folder(write_tiny_model("qwen3", tmp_path), PRESETS["270m"].config)
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ModelError, match="cannot use the tokenizer in"):
        FAMILIES["qwen3"].tokenizer_from_folder(tmp_path, PRESETS["270m"].config)


@pytest.mark.parametrize("proto", [b"", b"version https://git-lfs"])
def test_a_foreign_tokenizer_model(proto, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(proto)
    with pytest.raises(ModelError, match="not a SentencePiece model"):
        FAMILIES["gemma3"].tokenizer_from_folder(tmp_path, PRESETS["270m"].config)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (byte_level_keys("tekken"), "pre-tokenizer 'tekken'"),
        (gguf_keys(model="rwkv", tokens=[]), "'rwkv'"),
        (gguf_keys("gemma3"), "tokenizer.ggml.tokens' is missing"),
    ],
)
def test_unusable_ggufs(metadata, cause):
    with pytest.raises(ModelError, match=cause):
        tokenizer_from_gguf(metadata)
