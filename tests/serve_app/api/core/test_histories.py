"""Whatever an agent's history holds, the model sees all of it, and the prompt ends where it can reply."""

import functools
import json
import re
from dataclasses import replace
from enum import StrEnum
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from gemma_engine.errors import RequestError
from gemma_engine.loading import open_checkpoint
from gemma_engine.models import FAMILIES
from gemma_engine.models.gemma4.tool_schemas import MOST_ADDED, plain_tools
from gemma_engine.text.template import JinjaFormat
from tests.conversations import ASK, TOOLS, calling, result, say
from tests.gemma_engine.images.test_decoding import claiming
from tests.pictures import blobs, saved, user
from tests.serve_app.api.core.test_prompts import text
from tests.serve_app.api.families import card_with, gemma4_card, qwen_card

GEMMA_4 = ("gemma4", *(f"gemma4_v{number}" for number in range(2, 11)))
OTHERS = ("gemma3", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "smollm2")
PICTURE = blobs(0, 24, 24)
Q = '<|"|>'
# A turn of the model's, as it writes one, with each result in its place.
THOUGHT = r"(<\|channel>thought\n[^<]*<channel\|>)"
IMAGES = r"(<\|image><image\|>)*"
CALL = r"(<\|tool_call>[^<]+<tool_call\|>)"
STEP = rf"{THOUGHT}?[^<]*+({CALL}+(<\|tool_response>[^<]+<tool_response\|>{IMAGES})+)?"
WORDS = r"([^<]|<\|(think\||image|tool)>|<(image|tool)\|>)*"
TURN = rf"<\|turn>(model\n(?>({STEP})+)|(system|user)\n{WORDS})<turn\|>\n"
GEMMA_4_PROMPT = re.compile(rf"<bos>({TURN})*<\|turn>model\n({STEP})*?(<\|channel>thought\n)?")


@pytest.fixture(scope="module")
def card_of(templates, seeing_model, hybrid_model):
    @functools.cache
    def make(name):
        if name.startswith(("qwen", "smol")):
            card = qwen_card(templates[name], thinks=name.startswith("qwen3"))
            own = open_checkpoint(str(hybrid_model)).tokenizer.with_format(JinjaFormat(templates[name], {}))
            return replace(card, tokenizer=own) if "3_5" in name else card
        checkpoint = open_checkpoint(
            str(seeing_model("gemma-27b-like" if name == "gemma3" else "gemma-e2b-like"))
        )
        tokenizer = checkpoint.tokenizer
        if name != "built-in":
            family = FAMILIES[checkpoint.config.family]
            tokenizer = tokenizer.with_format(family.chat_format(JinjaFormat(templates[name], {})))
        return replace(card_with(tokenizer), tower=checkpoint.open_tower("images").config, context=1 << 16)

    return make


def shown(card, messages, tools=(), **fields):
    return re.sub(r"<\|image\|>|<image_soft_token>", "", text(card, messages, tools, **fields))


@st.composite
def histories(draw, has_tower):
    """Its messages, the words that must be shown in that order, and how many pictures."""
    messages = []
    words = []
    pictures = 0

    def word():
        words.append(f"w{len(words)}w")
        return words[-1]

    def content(may_have_picture):
        nonlocal pictures
        has_picture = may_have_picture and draw(st.booleans())
        pictures += has_picture and has_tower
        return user(word(), *[PICTURE] * has_picture, detail="low")["content"]

    for role in draw(
        st.lists(st.sampled_from(["user", "system", "assistant", "calls", "calls"]), min_size=1, max_size=6)
    ):
        thinking = {"reasoning_content": "Hm."} if draw(st.booleans()) else {}
        if role != "calls":
            messages.append(say(role, content(role == "user" and has_tower), **thinking))
            continue
        said = draw(st.sampled_from(["", "\n", None]))
        message = calling(*[("now", {})] * draw(st.integers(1, 2)), content=said or word(), **thinking)
        for call in message["tool_calls"]:
            call["id"] = word()
            call["function"]["arguments"] = f'{{"key": "{call["id"]}' + draw(
                st.sampled_from(['"}', '", "cu', ""])
            )
        messages.append(message)
        answered = (call for call in message["tool_calls"] if draw(st.integers(0, 4)))
        messages += [say("tool", content(True), tool_call_id=call["id"]) for call in answered]
    return messages, words, pictures


@pytest.mark.parametrize("name", ["built-in", *GEMMA_4, *OTHERS])
def test_all_of_any_history_is_shown_in_order_and_the_model_has_the_word(card_of, name):
    card = card_of(name)
    openings = [
        shown(card, [ASK], reasoning_effort=each).rpartition("😀")[2].strip(" ") for each in ("none", "low")
    ]

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(histories(bool(card.tower)), st.booleans(), st.booleans())
    def check(history, has_tools, thinks):
        messages, words, pictures = history
        prompt = shown(card, messages, TOOLS[2:] * has_tools, reasoning_effort="low" if thinks else "none")
        assert re.findall(r"w\d+w", prompt) == words
        assert len(re.findall(r"<\|image>|<start_of_image>", prompt)) == pictures
        if name in OTHERS:
            assert prompt.endswith(openings[thinks])
            return
        assert GEMMA_4_PROMPT.fullmatch(prompt.replace(Q, "")), prompt
        ending = rf"(<\|turn>model\n|<tool_response\|>{IMAGES})(<\|channel>thought\n(<channel\|>)?)?\Z"
        assert re.search(ending, prompt)

    check()


@pytest.mark.parametrize("name", ["built-in", *GEMMA_4])
def test_gemma_4_reads_text_before_its_call_and_an_image_after_its_result(card_of, name):
    call = calling(("shot", {}), content="Let me look.", reasoning_content="Hm.")
    call["tool_calls"][0]["function"]["arguments"] = '{"area": [1, 2], "path": "/tmp/a'
    answer = user("Taken.", PICTURE, detail="low") | {"role": "tool", "tool_call_id": "id0"}
    assert shown(card_of(name), [say("user", "Go"), call, answer], reasoning_effort="low") == (
        "<bos><|turn>system\n<|think|>\n<turn|>\n<|turn>user\nGo<turn|>\n<|turn>model\n"
        f"<|channel>thought\nHm.\n<channel|>Let me look.<|tool_call>call:shot{{area:[1,2],path:{Q}/tmp/a{Q}}}"
        f"<tool_call|><|tool_response>response:shot{{value:{Q}Taken.{Q}}}<tool_response|><|image><image|>"
        "<|channel>thought\n"
    )


def test_a_fine_tunes_own_template_is_kept_for_agents(templates, card_of):
    own = JinjaFormat(templates["gemma4_v8"].replace("{{- bos_token -}}", "{{- bos_token -}}Ours. "), {})
    card = card_of("built-in")
    card = replace(card, tokenizer=card.tokenizer.with_format(FAMILIES["gemma4"].chat_format(own)))
    assert shown(card, [ASK], TOOLS).startswith("<bos>Ours.")


@pytest.mark.parametrize(
    "file",
    [b"not an image", saved(blobs(1, 300, 300))[:400], claiming(9000, 9000)],
    ids=["junk", "cut", "huge"],
)
def test_a_tools_picture_that_cannot_be_read_becomes_a_line(card_of, file):
    answer = user("Two:", file, PICTURE, detail="low") | {"role": "tool", "tool_call_id": "id0"}
    assert shown(card_of("gemma4_v10"), [ASK, calling(("shot", {})), answer]).endswith(
        f"Two:\n(An image was left out here, because it cannot be read.){Q}}}<tool_response|><|image><image|>"
    )


def test_old_screenshots_make_room_sixteen_at_a_time(card_of):
    step = [calling(("shot", {})), user(PICTURE, detail="low") | {"role": "tool", "tool_call_id": "id0"}]
    prompts = [shown(card_of("built-in"), [ASK, *step * count]) for count in (64, 65, 80, 81)]
    assert [prompt.count("<|image>") for prompt in prompts] == [64, 49, 64, 49]
    assert prompts[2].startswith(prompts[1])


def test_a_screenshot_goes_if_the_users_own_pictures_leave_it_no_room(card_of):
    result = user(PICTURE, detail="low") | {"role": "tool", "tool_call_id": "id0"}
    prompt = shown(card_of("built-in"), [user(*[PICTURE] * 64, detail="low"), calling(("shot", {})), result])
    assert (prompt.count("<|image>"), prompt.count("An earlier image")) == (64, 1)


def test_with_truncation_a_users_old_pictures_go_and_their_words_stay(card_of):
    history = [user(PICTURE, f"Q{number}.", detail="low") for number in range(65)]
    prompt = shown(card_of("built-in"), history, truncation="auto")
    assert (prompt.count("<|image>"), prompt.count("An earlier image"), prompt.count("Q")) == (49, 16, 65)
    with pytest.raises(RequestError, match="there are 65 images"):
        shown(card_of("built-in"), [user(*[PICTURE] * 65, detail="low")], truncation="auto")


def test_a_result_whose_call_is_gone_is_still_read():
    assert text(gemma4_card(), [result(7, "21"), ASK]).startswith(
        "<bos><|turn>user\nThe result of an earlier call to a tool:\n21<turn|>"
    )


class Unit(StrEnum):
    C = "C"
    F = "F"


class Place(BaseModel):
    town: str
    near: "Place | None" = None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


def typed(kind, **fields):
    return "{" + "".join(f"{key}:{value}," for key, value in fields.items()) + f"type:'{kind}'}}"


STRING = typed("STRING")
UNIT = {"enum": "['C','F']"}
PLACE = {
    "properties": f"{{near:{typed('OBJECT', nullable='true', properties='{}')},town:{STRING}}}",
    "required": "['town']",
}
PETS = f"""{{kind:{typed("STRING", enum="['cat','dog']")},lives:{typed("INTEGER")}}}"""


@pytest.mark.parametrize("name", ["built-in", "gemma4_v10"])
@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Unit, typed("STRING", description="'Said.'", **UNIT)),
        (Unit | None, typed("STRING", description="'Said.'", **UNIT, nullable="true")),
        (Place, typed("OBJECT", description="'Said.'", **PLACE)),
        (Cat | Dog, typed("OBJECT", description="'Said.'", properties=PETS, required="['kind']")),
        (int | str, typed("INTEGER", description="'Said. It may also be: string.'")),
        (Literal[1, 2], typed("INTEGER", description="'Said. One of: [1, 2].'")),
        (dict[str, int], typed("OBJECT", description="'Said.'", properties="{}")),
        (
            list[Unit],
            typed("ARRAY", description="'Said.'", items="{enum:['C','F'],title:'Unit',type:'STRING'}"),
        ),
    ],
    ids=range(8),
)
def test_gemma_4_is_shown_what_pydantic_means(card_of, name, annotation, expected):
    class Arguments(BaseModel):
        value: annotation = Field(description="Said.")

    tools = [{"function": {"name": "f", "parameters": Arguments.model_json_schema()}}]
    assert f"properties:{{value:{expected}}},required:['value']" in shown(
        card_of(name), [ASK], tools
    ).replace(Q, "'")


def test_references_that_double_at_each_level_stay_near_their_size():
    halves = [{key: {"$ref": f"#/$defs/{level + 1}"} for key in "ab"} for level in range(40)]
    definitions = {str(level): {"properties": each} for level, each in enumerate(halves)} | {"40": {}}
    schema = {"$ref": "#/$defs/0", "$defs": definitions}
    prompt = text(
        replace(gemma4_card(), context=1 << 20), [ASK], [{"function": {"name": "f", "parameters": schema}}]
    )
    assert len(json.dumps(schema)) < len(prompt) < 16 * len(json.dumps(schema))


def test_many_such_tools_share_one_allowance():
    wide = {"properties": {f"p{number}": {"$ref": "#/$defs/long"} for number in range(50)}}
    schema = wide | {"$defs": {"long": {"description": "a" * 1000}}}
    tools = [{"function": {"name": "f", "parameters": schema}}] * 200
    assert len(json.dumps(list(plain_tools(tools)))) < 2 * len(json.dumps(tools)) + MOST_ADDED
