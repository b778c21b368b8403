import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from gemma_engine.errors import RequestError
from gemma_engine.loading import open_checkpoint
from gemma_engine.text import Message
from tests.goldens import FOLDER, load_golden

TEXT = (FOLDER / "text.txt").read_text("utf-8")
BYTES = open_checkpoint("random:270m").tokenizer
A = 238 + ord("a")


def test_gemma_encodes_as_sentencepiece_does(gemma, gemma_proto):
    text = TEXT + "<start_of_turn>\t\t<b>x</b>   \0\U0001fae9<end_of_turn>"
    assert gemma.encode(text) == SentencePieceProcessor(model_proto=gemma_proto).encode(text)
    assert gemma.decode(gemma.encode(text)) == text


def test_smollm_encodes_as_transformers_does(smollm):
    assert smollm.encode(TEXT)[:1200] == load_golden("smollm2")["tokens"]
    assert smollm.decode(smollm.encode(TEXT + "\U0001fae9<|im_end|>")) == TEXT + "\U0001fae9<|im_end|>"


def test_special_tokens_in_a_raw_prompt_are_special(gemma, smollm):
    assert gemma.encode("<bos><start_of_turn>\n<end_of_turn><eos>") == [2, 105, 107, 106, 1]
    assert smollm.encode("<|im_start|><|im_end|>") == [1, 2]


@pytest.mark.parametrize(
    ("prompt", "tokens", "supplied"),
    [
        ("a", (2, A), 1),
        ("<bos>a", (2, A), 0),
        ([A], (2, A), 1),
        ([2, A], (2, A), 0),
        ([A, 2], (2, A, 2), 1),
        ("", (2,), 1),
    ],
)
def test_a_prompt_starts_with_one_bos(prompt, tokens, supplied):
    assert BYTES.encode_prompt(prompt) == (tokens, supplied)


def test_no_bos_is_added_if_the_caller_or_the_model_wants_none(smollm):
    assert BYTES.encode_prompt("a", add_special_tokens=False) == ((A,), 0)
    assert smollm.encode_prompt("Hi") == ((26843,), 0)


def test_token_bytes_and_ids(gemma, smollm):
    assert [gemma.token_bytes(token) for token in gemma.encode("\U0001fae9")] == [
        b"\xf0", b"\x9f", b"\xab", b"\xa9"
    ]  # fmt: skip
    assert [gemma.token_bytes(token) for token in (2, 106, 262_144, -1)] == [
        b"<bos>",
        b"<end_of_turn>",
        b"",
        b"",
    ]
    assert [gemma.token_id(piece) for piece in ("<end_of_turn>", "<unk>", "<no such>")] == [106, 3, None]
    assert [smollm.token_bytes(token) for token in (2, 198, 49_152)] == [b"<|im_end|>", b"\n", b""]
    assert [smollm.token_id(piece) for piece in ("<|im_end|>", "<no such>")] == [2, None]


def test_max_token_bytes_is_the_longest_token(gemma, smollm):
    for tokenizer in (gemma, smollm, BYTES):
        assert tokenizer.max_token_bytes == max(len(tokenizer.token_bytes(token)) for token in range(262_144))


@settings(derandomize=True)
@given(st.text())
def test_the_byte_tokenizer_takes_any_text(text):
    tokens = BYTES.encode(text)
    assert BYTES.decode(tokens) == text
    assert all(token < 512 for token in tokens)


def test_the_byte_tokenizer_reads_other_ids_as_words():
    assert all(BYTES.decode([token]).strip().isalpha() for token in (4, 237, 494, 262_143))


def test_a_lone_surrogate_is_the_requests_fault():
    with pytest.raises(RequestError, match=r"U\+D83D") as caught:
        BYTES.encode_prompt("a\ud83d")
    assert caught.value.param == "prompt"


@pytest.mark.parametrize("name", ["gemma", "smollm"])
def test_a_tokenizer_survives_pickling(name, request):
    tokenizer, chat = request.getfixturevalue(name), [Message("user", "Hi <eos> <|im_end|>")]
    tokens = tokenizer.encode_chat(chat)
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert (copy.encode_chat(chat), copy.digest) == (tokens, tokenizer.digest)


def test_the_package_does_not_import_jax():
    check = "import sys, gemma_engine.text; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=FOLDER.parents[1]).returncode == 0
