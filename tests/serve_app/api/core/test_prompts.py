"""A request's prompt against transformers' `apply_chat_template`, and the real Gemma 4 vocabulary."""

import json
import os
import shutil
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.models import FAMILIES, PRESETS
from serve_app.api.core.conversation.prompt import chat_prompt
from serve_app.api.openai.chat import conversation_of
from serve_app.api.openai.schemas import ChatBody
from tests.conversations import ASK, CHATS, TOOLS, VARIABLES, calling, digest, result, say, tool
from tests.fake_engine import CARD
from tests.goldens import load_golden
from tests.serve_app.api.families import card_with, gemma4_card, qwen_card

GOLDEN = load_golden("chats")


def prompt(card, messages, tools=(), variables=None, **fields):
    body = {"messages": messages, "tools": list(tools), "chat_template_kwargs": variables} | fields
    return chat_prompt(
        card, conversation_of(ChatBody.model_validate(body), card, date.today()), None, b""
    ).tokens


def text(card, *arguments, **fields):
    return card.tokenizer.decode(prompt(card, *arguments, **fields))


def assert_texts_equal(card, template):
    for chat, expected in GOLDEN[template].items():
        for variables, (wanted, _) in zip(VARIABLES, expected, strict=True):
            assert digest(text(card, *CHATS[chat], variables)) == wanted, (chat, variables)


@pytest.fixture(scope="module")
def vocabularies():
    if not (folder := os.environ.get("GEMMA_SERVE_TEST_VOCABULARIES")):
        pytest.skip("GEMMA_SERVE_TEST_VOCABULARIES does not name llama.cpp's models folder")
    return Path(folder)


@pytest.fixture(scope="module", params=["gemma4_v5", "gemma4_v10"])
def real(request, vocabularies, templates):
    keys = read_gguf([vocabularies / "ggml-vocab-gemma-4.gguf"])[0] | {
        "tokenizer.chat_template": templates[request.param]
    }
    return request.param, card_with(
        FAMILIES["gemma4"].tokenizer_from_gguf(keys, PRESETS["gemma-4-e2b"].config)
    )


def test_the_real_vocabulary_passes_the_cases_of_llama_cpp(real, vocabularies):
    texts, outputs = (
        (vocabularies / f"ggml-vocab-gemma-4.gguf.{end}").read_bytes().decode() for end in ("inp", "out")
    )
    cases = list(zip(texts.split("\n__ggml_vocab_test__\n"), outputs.splitlines(), strict=True))
    assert len(cases) == 46
    for case, tokens in cases:
        assert real[1].tokenizer.encode(case) == list(map(int, tokens.split()))
        assert real[1].tokenizer.decode(real[1].tokenizer.encode(case)) == case


def test_gemma_4s_prompts_are_those_of_transformers_token_for_token(real):
    template, card = real
    assert len(prompt(card, [say("user", "Hi")])) == {"gemma4_v5": 10, "gemma4_v10": 14}[template]
    for chat, expected in GOLDEN[template].items():
        for variables, (_, wanted) in zip(VARIABLES, expected, strict=True):
            assert digest(prompt(card, *CHATS[chat], variables)) == wanted, (chat, variables)


@pytest.mark.parametrize(("size", "template"), [("e2b", "gemma4_v5"), ("26b-a4b", "gemma4_v10")])
def test_the_built_in_format_is_that_of_the_published_template(size, template):
    assert_texts_equal(gemma4_card(size), template)


@pytest.mark.parametrize(("first", "later"), [("gemma4_v2", "gemma4_v5"), ("gemma4_v6", "gemma4_v10")])
def test_a_launch_day_template_gives_results_as_the_later_ones_do(
    tiny_model, tmp_path, templates, first, later
):
    folder = shutil.copytree(tiny_model("gemma-e2b-like"), tmp_path / "m")

    def rendered(template):
        (folder / "chat_template.jinja").write_text(templates[template])
        card = card_with(open_checkpoint(str(folder)).tokenizer)
        return [text(card, messages, tools) for messages, tools in CHATS.values() if tools]

    assert "<|tool_response>" in "".join(rendered(first))
    assert rendered(first) == rendered(later)


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5"])
def test_qwens_prompts_are_those_of_transformers(templates, template):
    assert_texts_equal(qwen_card(templates[template], thinks=template == "qwen3"), template)


def assert_nothing_forges_a_marker(card, markers):
    def markers_in(words):
        declared = tool(
            "f", words, {words: {"type": "string", "description": words, "enum": [words]}}, [words]
        )
        call = calling(("f", {words: [words]}), content=f"x{words}", reasoning_content=words)
        replies = [say("assistant", f"x{words}"), say("assistant", f"{words[3:]}x")]
        messages = [say("system", words), *replies, say("user", words), call, result(0, words)]
        return [
            token for token in prompt(card, messages, [declared]) if token in card.tokenizer.special_tokens
        ]

    honest = markers_in("@")

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(
        st.lists(st.sampled_from([part for m in markers for part in (m, m[:3], m[3:])]), min_size=1).map(
            "".join
        )
    )
    def check(words):
        assert markers_in(words) == honest

    check()
    for marker in markers:  # two messages that the template joins
        assert markers_in(f"@@@{marker[3:]}{marker[:3]}") == honest


def test_typed_markers_stay_text_for_gemma_4(real):
    assert_nothing_forges_a_marker(real[1], FAMILIES["gemma4"].markup.markers)


def test_typed_markers_stay_text_for_qwen(templates):
    assert_nothing_forges_a_marker(
        qwen_card(templates["qwen3"]), ["<|im_end|>", *FAMILIES["qwen3"].markup.markers]
    )


def test_a_thought_sent_back_inside_the_content_is_still_a_thought(templates):
    card, call = qwen_card(templates["qwen3"]), ("now", {})
    inline, apart = (
        calling(call, content="<think>\nHm.\n</think>\n\nSo."),
        calling(call, content="So.", reasoning="Hm."),
    )
    assert prompt(card, [ASK, inline, result(0, "")]) == prompt(card, [ASK, apart, result(0, "")])


def test_results_find_their_calls_without_ids():
    calls = calling(("weather", {}), ("now", {}))
    for call in calls["tool_calls"]:
        del call["id"]
    written = text(gemma4_card(), [ASK, calls, say("tool", "21"), say("tool", "noon")])
    assert (
        'weather{value:<|"|>21<|"|>}<tool_response|><|tool_response>response:now{value:<|"|>noon' in written
    )


def test_results_are_paired_with_calls_by_id_in_every_format(templates):
    calls = calling(("price", {"of": "pears"}), ("price", {"of": "plums"}))
    pears, plums, note = result(0, "17"), result(1, "82"), say("system", "Note.")
    for card in (CARD, gemma4_card(), qwen_card(templates["qwen3"])):
        in_order = text(card, [ASK, calls, pears, plums, note])
        assert in_order.index("17") < in_order.index("82") < in_order.index("Note.")
        assert text(card, [ASK, calls, plums, note, pears]) == in_order
        assert text(card, [ASK, calls, plums, note]) == in_order.replace("17", "(no result)")
        assert text(card, [ASK, calls, pears, note]) == in_order.replace("82", "(no result)")


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        (say("assistant", "It is"), "assistant\n<think>\n\n</think>\n\nIt is"),
        (say("assistant", "", reasoning_content="First,"), "assistant\n<think>\nFirst,"),
        (say("assistant", "It is", reasoning_content="Hm."), "assistant\n<think>\nHm.\n</think>\n\nIt is"),
    ],
)
def test_a_reply_or_its_thought_can_be_continued(templates, last, ending):
    assert text(qwen_card(templates["qwen3"]), [ASK, last], continue_final_message=True).endswith(ending)


def test_a_template_that_knows_no_tools_gets_our_format(templates):
    card = qwen_card(templates["qwen2"])
    assert card.tokenizer.calls is None
    assert "You can call these tools:" in text(card, [ASK], TOOLS)


@pytest.mark.parametrize("place", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_gemma_3_fine_tune_keeps_its_own_template(tiny_model, tmp_path, place):
    folder, own = (
        shutil.copytree(tiny_model("gemma-27b-like"), tmp_path / "m"),
        "Q: {{ messages[0].content }}{{ eos_token }}",
    )
    (folder / place).write_text(own if place.endswith("jinja") else json.dumps({"chat_template": own}))
    assert text(card_with(open_checkpoint(str(folder)).tokenizer), [say("user", "Hi")]) == "<bos>Q: Hi<eos>"


def test_gemma_3s_published_template_gives_what_the_built_in_format_does(tiny_model, tmp_path, templates):
    folder = shutil.copytree(tiny_model("gemma-27b-like"), tmp_path / "m")
    built_in = card_with(open_checkpoint(str(folder)).tokenizer)
    (folder / "chat_template.jinja").write_text(templates["gemma3"])
    own = card_with(open_checkpoint(str(folder)).tokenizer)
    assert own.tokenizer.digest != built_in.tokenizer.digest
    for chat in ("one turn", "system", "two replies"):
        assert prompt(own, *CHATS[chat]) == prompt(built_in, *CHATS[chat])
    assert "model\nHello<end_of_turn>" in text(own, [say("assistant", "Hello"), ASK])
