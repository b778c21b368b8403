"""Each kind of tower against transformers, and what the engine promises about images."""

import functools
import shutil
from dataclasses import replace

import pytest

from gemma_engine import Engine
from gemma_engine.chat_prompt import encode_chat
from gemma_engine.errors import RequestError
from gemma_engine.images import Picture
from gemma_engine.text import ChatOptions, Message
from gemma_engine.text.chat import IMAGE
from gemma_engine.text.template import JinjaFormat
from gemma_engine.types import Request, View, Watch
from tests.gemma_engine.running import GREEDY, answer, drain, errors_against, run
from tests.goldens import load_golden
from tests.pictures import blobs, saved
from tests.tiny_towers import MARKER_IDS, TOWERS, chats, write_seeing_model

GEMMA3, E2B = "gemma-27b-like", "gemma-e2b-like"


@pytest.fixture(scope="module")
def engine_for(seeing_model):
    """Its steps are smaller than any image, and end at no page's edge."""
    return functools.cache(
        lambda name: Engine.load(seeing_model(name), step_tokens=23, max_batch=4, bf16_dots=False)
    )


def prompt_for(card, turns, detail="low"):
    messages = [
        Message(
            "assistant" if index % 2 else "user",
            "".join(part if isinstance(part, str) else IMAGE for part in parts),
        )
        for index, parts in enumerate(turns)
    ]
    pictures = [
        Picture(saved(part), detail) for parts in turns for part in parts if not isinstance(part, str)
    ]
    return encode_chat(card, messages, pictures, ChatOptions())


def ask(engine, *parts, id="a", **fields):
    tokens, spans, media = prompt_for(engine.card, [parts])
    return Request(id, tokens, 4, GREEDY, ignore_eos=True, logprobs=2, spans=spans, media=media, **fields)


def decoded(view):
    return view if isinstance(view, View) else view.decode()


@pytest.mark.parametrize("chat", chats())
@pytest.mark.parametrize("name", TOWERS)
def test_it_matches_transformers(engine_for, templates, name, chat):
    engine, golden, (detail, turns) = engine_for(name), load_golden("images")[name][chat], chats()[chat]
    template = JinjaFormat(templates["gemma3" if name == GEMMA3 else "gemma4"], {"bos_token": "<bos>"})
    card = replace(engine.card, tokenizer=engine.card.tokenizer.with_format(template))
    prompt = prompt_for(card, turns, detail)
    assert list(prompt.tokens) == [token for token, count in golden["prompt"] for _ in range(count)]
    assert errors_against(golden, engine, prompt).max() < 0.01
    # A checkpoint with no template differs only by the empty thought that the large sizes are given.
    assert prompt_for(engine.card, turns, detail).tokens[: len(prompt.tokens)] == prompt.tokens


@pytest.mark.parametrize("name", [GEMMA3, "gemma-26b-like"])
@pytest.mark.parametrize(
    ("options", "bound"),
    [pytest.param({"ops": "reference"}, 0.01, marks=pytest.mark.slow), ({"precision": "q8"}, 0.3)],
)
def test_so_do_the_reference_ops_and_eight_bits(seeing_model, templates, name, options, bound):
    engine = Engine.load(
        seeing_model(name), max_batch=1, introspection=False, step_tokens=16, bf16_dots=False, **options
    )
    golden, (detail, turns) = load_golden("images")[name]["three"], chats()["three"]
    tokens = tuple(token for token, count in golden["prompt"] for _ in range(count))
    assert (
        errors_against(golden, engine, prompt_for(engine.card, turns, detail)._replace(tokens=tokens)).max()
        < bound
    )


@pytest.mark.parametrize("name", TOWERS)
def test_a_picture_is_encoded_once_and_shares_no_page_with_another(engine_for, name):
    engine, one = engine_for(name), blobs(10, 60, 60)
    (other := one.copy()).putpixel((59, 59), (0, 0, 0))
    before, request = engine.stats.encoded_spans, ask(engine, one, "What?")
    first, twin = run(engine, request, replace(request, id="b"))
    (again,) = run(engine, ask(engine, one, "And what else?"))
    assert again.cached_tokens > request.spans[0].stop - 16
    (moved,) = run(engine, ask(engine, "Now this:", one, "What?"))
    assert (engine.stats.encoded_spans - before, moved.cached_tokens) == (1, 0)
    assert answer(twin) == answer(first)

    different, private = run(engine, ask(engine, other, "What?"), replace(request, id="b", cache_scope=b"b"))
    assert different.cached_tokens <= request.spans[0].start and private.cached_tokens == 0
    assert answer(different) != answer(first) == answer(private)
    assert engine.stats.encoded_spans - before == 3


def test_a_prefix_hit_may_end_inside_an_image_that_sees_itself_whole(engine_for):
    engine = engine_for(GEMMA3)
    request = ask(engine, "Look at this.", blobs(11, 40, 40))
    request = replace(request, prompt=request.prompt[: request.spans[0].stop + 1])
    (first,), (second,) = run(engine, request), run(engine, request)
    assert request.spans[0].start < second.cached_tokens < request.spans[0].stop
    assert answer(first) == answer(second)


def test_a_stream_goes_on_between_slices_and_an_abandoned_image_stops(seeing_model, engine_for):
    engine = Engine.load(
        seeing_model(GEMMA3), token_gap_ms=1, max_batch=4, prefix_cache=False, bf16_dots=False
    )
    engine._seconds_for_encoding = lambda: 0  # one slice between steps
    request = ask(engine, blobs(12, 50, 50), "Well?")
    engine.add(Request("stream", (2, 5), 60, ignore_eos=True, watch=Watch((0,), 1)))  # which drafts nothing
    engine.add(request)
    for _ in range(5):
        assert [event.request_id for event in engine.step()] == ["stream"]
    engine.abort("a")
    engine.step()
    engine.add(request)
    for _ in range(4 * 3):  # a pass for each of three layers and one more, over three chunks
        assert [event.request_id for event in engine.step()] == ["stream"]
        assert engine.stats.encoded_spans == 0
    assert answer(drain(engine)["a"]) == answer(run(engine_for(GEMMA3), request)[0])
    assert engine.stats.encoded_spans == 1


@pytest.mark.parametrize("name", [GEMMA3, E2B])
def test_text_gets_the_same_bits_with_and_without_the_tower(engine_for, seeing_model, name):
    blind = Engine.load(seeing_model(name), images=False, max_batch=1, introspection=False, bf16_dots=False)
    engine, text = engine_for(name), Request("b", tuple(range(2, 90)), 5, logprobs=1, prompt_logprobs=True)
    pictured = ask(engine, blobs(13, 20, 20), "?")
    assert answer(run(engine, pictured, text)[1]) == answer(run(blind, text)[0])
    with pytest.raises(RequestError, match="takes no images: the operator has switched it off"):
        blind.add(pictured)


@pytest.mark.parametrize("name", [GEMMA3, E2B])
def test_typed_markers_are_text(engine_for, name):
    typed = "<start_of_image><image_soft_token><end_of_image><|image><|image|><image|>"
    prompt = prompt_for(engine_for(name).card, [[typed, blobs(0, 9, 9), typed]])
    assert len(prompt.spans) == 1
    assert (
        sum(token in MARKER_IDS for token in prompt.tokens)
        == prompt.spans[0].stop - prompt.spans[0].start + 2
    )


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (1, 5000), (3, 700)])
@pytest.mark.parametrize("name", TOWERS)
def test_any_shape_is_seen(engine_for, name, size):
    assert run(engine_for(name), ask(engine_for(name), blobs(0, *size)))[0].finish_reason == "length"


@pytest.mark.parametrize(
    "change",
    [
        {"pixels": b"x"},
        {"size": (36, 144)},
        {"size": (-72, -72)},
        {"start": -1},
        {"stop": 999},
        {"start": 999},
    ],
)
def test_a_span_that_the_tower_cannot_fill_is_refused(engine_for, change):
    request = ask(engine_for(GEMMA3), blobs(0, 9, 9))
    (span,) = request.spans
    if change.keys() <= {"start", "stop"}:
        request = replace(request, spans=(span._replace(**change),))
    else:
        request = replace(
            request, media={span.digest: replace(decoded(request.media[span.digest]), **change)}
        )
    with pytest.raises(RequestError, match=r"the tower makes no|must be in order"):
        engine_for(GEMMA3).add(request)


def test_the_lens_reads_an_image_only_where_it_can_be_cut(engine_for):
    request = ask(engine_for(E2B), blobs(0, 9, 9), watch=Watch((1,), 0))
    assert len(run(engine_for(E2B), request)[0].columns) == len(request.prompt) + 3
    with pytest.raises(RequestError, match="only after its images"):
        engine_for(GEMMA3).add(ask(engine_for(GEMMA3), blobs(0, 9, 9), watch=Watch((1,), 0)))


def test_a_tokenizer_without_the_markers_serves_only_text(tiny_model, tmp_path):
    folder = write_seeing_model(E2B, tmp_path)
    shutil.copy(tiny_model(E2B) / "tokenizer.json", folder)
    assert (
        Engine.load(folder, max_batch=1, introspection=False).card.no_images
        == "its tokenizer has no markers for that"
    )
