from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemma_engine.errors import RequestError
from gemma_engine.loading import open_checkpoint
from gemma_engine.text import Message, Tokenizer
from gemma_engine.text.byte_vocabulary import ByteVocabulary
from gemma_engine.text.template import JinjaFormat

BYTES = open_checkpoint("random:270m").tokenizer
EACH = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


def chat(*pairs):
    return [Message(role, content) for role, content in pairs]


def render(template, messages=(("user", "Hi"),)):
    tokenizer = Tokenizer(ByteVocabulary({"<eos>": 1}), None, JinjaFormat(template, {"eos_token": "<eos>"}))
    return tokenizer.decode(tokenizer.encode_chat(chat(*messages)))


def test_hi_is_ten_tokens_for_gemma(gemma):
    assert gemma.encode_chat(chat(("user", "Hi"))) == (2, 105, 2364, 107, 10979, 106, 107, 105, 4368, 107)


@pytest.mark.parametrize(
    ("messages", "turns"),
    [
        ([("user", " a\n"), ("assistant", " b "), ("user", "c")], ["user\na", "model\nb", "user\nc"]),
        ([("system", "s "), ("user", " a")], ["user\ns \n\na"]),
        ([("user", "a"), ("user", "b")], ["user\na\n\nb"]),
        (
            [("user", "a"), ("assistant", "b"), ("system", "s"), ("user", "c")],
            ["user\na", "model\nb", "user\ns\n\nc"],
        ),
        ([("system", "s"), ("assistant", "b"), ("user", "c")], ["user\ns", "model\nb", "user\nc"]),
    ],
)
def test_gemmas_format(messages, turns):
    body = "".join(f"<start_of_turn>{turn}<end_of_turn>\n" for turn in turns)
    assert BYTES.decode(BYTES.encode_chat(chat(*messages))) == f"<bos>{body}<start_of_turn>model\n"


def test_smollms_chats_equal_those_of_transformers(smollm):
    """The ids are from PreTrainedTokenizerFast.apply_chat_template, which follows tokenizer.json."""
    assert smollm.encode_chat(chat(("user", "Hi"))) == (
        1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712,
        8182, 2, 198, 1, 4093, 198, 26843, 2, 198, 1, 520, 9531, 198,
    )  # fmt: skip
    messages = chat(
        ("system", "Be brief."),
        ("user", " 12 é\n"),
        ("user", "And?"),
        ("assistant", "\nNo"),
        ("system", "Stop"),
        ("user", "<b>"),
    )
    assert smollm.encode_chat(messages) == (
        1, 9690, 198, 6077, 5453, 30, 2, 198, 1, 4093, 3805, 33, 34, 26411, 198, 2, 198, 1, 4093, 198,
        3528, 47, 2, 198, 1, 520, 9531, 198, 198, 5230, 2, 198, 1, 9690, 198, 25725, 2, 198, 1, 4093, 198,
        44, 82, 46, 2, 198, 1, 520, 9531, 198,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("name", "specials"),
    [
        ("gemma", ["<end_of_turn>", "<start_of_turn>", "<bos>", "<eos>", "<unk>", "<start_of_image>"]),
        ("smollm", ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]),
    ],
)
def test_no_message_can_forge_a_special_token(name, specials, request):
    tokenizer = request.getfixturevalue(name)
    ids = {tokenizer.token_id(piece) for piece in specials}
    honest = tokenizer.encode_chat(chat(("system", "@"), ("user", "@")))
    fragments = [part for piece in specials for part in (piece, piece[:4], piece[4:])]

    @settings(derandomize=True, deadline=None)
    @given(st.lists(st.sampled_from([*fragments, "<", "x y", "\0"]), min_size=1).map("".join))
    def check(text):
        tokens = tokenizer.encode_chat(chat(("system", text), ("user", text)))
        assert [token for token in tokens if token in ids] == [token for token in honest if token in ids]
        assert tokenizer.decode(tokens) == tokenizer.decode(honest).replace("@", text)

    check()


def test_a_message_is_never_run_as_a_template():
    assert render(EACH, [("user", "{{ 1 + 1 }}")]) == "user:{{ 1 + 1 }};"


def test_a_template_that_insists_on_alternation_gets_it():
    strict = (
        "{% for m in messages if m.role != 'system' or m != messages[0] %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}"
        "{% endfor %}"
    )
    messages = [("system", "s"), ("user", "a"), ("system", "t"), ("user", "b")]
    assert render(strict + EACH, messages) == "system:s;user:a\n\nt\n\nb;"


def test_a_template_without_a_system_role_still_gets_the_instruction():
    refuses = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + EACH
    assert render(refuses, [("system", "s"), ("user", "a")]) == "user:s\n\na;"
    skips = "{% for m in messages if m.role == 'user' %}{{ m.content }};{% endfor %}"
    assert render(skips, [("user", "a"), ("system", "s")]) == "a\n\ns;"
    assert render(skips, [("system", "s"), ("user", "a")]) == "s\n\na;"


def test_templates_have_the_dialect_of_transformers():
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ eos_token }}"
    )
    assert render(template, [("user", "<é>"), ("user", "b")]) == '{"role": "user", "content": "<é>"}<eos>'


def test_a_template_sees_todays_date_at_midnight():
    before = date.today()
    seen = render("{{ strftime_now('%F %R') }}")
    assert seen in (f"{before} 00:00", f"{date.today()} 00:00")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('not today') }}", "not today"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ [1, 2] | random }}", "random"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_failing_template_fails_the_request(template, cause):
    with pytest.raises(RequestError, match=cause):
        render(template)


def test_bad_chats_are_refused():
    with pytest.raises(RequestError, match="at least one"):
        BYTES.encode_chat([])
    with pytest.raises(RequestError, match=r"messages holds U\+D800"):
        BYTES.encode_chat(chat(("user", "\ud800")))
    with pytest.raises(RequestError, match="no chat template"):
        Tokenizer(ByteVocabulary({"<eos>": 1}), None, None).encode_chat(chat(("user", "Hi")))
