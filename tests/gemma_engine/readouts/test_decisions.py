import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from typesafe_sdk import AsyncTypeSafeClient, Choice, Noul, Score

from gemma_engine import Engine, ModelError, RequestError
from gemma_engine.readouts.codes import find_codes
from gemma_engine.types import Question, Request
from serve_app.api.core.decisions import Answer
from tests.gemma_engine.running import run
from tests.goldens import load_golden

PATH = "/v1/decisions"
LEVELS = ["low", "middling", "high", "extreme"]
QUESTIONS = [
    {"type": "predicate", "instructions": "Is the customer pleased?", "name": "pleased"},
    {
        "type": "choice",
        "instructions": "Which team should answer?",
        "choices": [{"value": "billing", "description": "money"}, {"value": "shipping"}, {"value": "sales"}],
    },
    {"type": "score", "instructions": "How urgent is it?", "levels": [{"label": label} for label in LEVELS]},
]


def choice(*values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": value} for value in values]}


async def probabilities(api, question, **fields):
    [answer] = (await api.ok(PATH, {"input": "x", "questions": [question]} | fields))["answers"]
    return [entry["probability"] for entry in answer["probabilities"]]


def test_confidence_and_score_by_hand():
    answer = Answer([0.7, 0.2, 0.1], None)
    assert answer.as_choice() == pytest.approx({"confidence": 0.55})
    assert answer.as_score() == pytest.approx({"score": 0.4, "confidence": 0.4})


async def test_the_openai_client_gets_transformers_probabilities(gemma_api):
    golden = load_golden("readouts")
    reply = await gemma_api.openai.decisions.create(
        model="fake", input=golden["state"], questions=QUESTIONS, extra_body={"code_mass": True}
    )
    type(reply).model_validate(reply.model_dump())  # the client itself does not validate
    pleased, team, urgency = reply.answers
    found = [[pleased.probability, 1 - pleased.probability]]
    found += [[entry.probability for entry in answer.probabilities] for answer in (team, urgency)]
    for answer, got, expected in zip(reply.answers, found, golden["decisions"], strict=True):
        assert got == pytest.approx(expected["probabilities"], abs=0.01)
        assert answer.code_mass == pytest.approx(expected["mass"], rel=0.02)
    assert pleased.name == "pleased"
    assert team.choice == ["billing", "shipping", "sales"][np.argmax(found[1])]


async def test_the_typesafe_client_gets_the_same_answers(api):
    questions = {
        "pleased": Noul(instructions="Is the customer pleased?"),
        "team": Choice(
            instructions="Which team should answer?",
            criteria={"billing": "money", "shipping": None, "sales": None},
        ),
        "urgency": Score(instructions="How urgent is it?", criteria=LEVELS),
    }
    async with AsyncTypeSafeClient(base_url=api.url, api_key="none") as client:
        reply = await client.system_one(state={"text": "late"}, questions=questions, model="fake")
    state = [{"role": "user", "content": [{"type": "input_json", "data": {"text": "late"}}]}]
    assert (await api.post(PATH, {"input": state, "questions": QUESTIONS}))[0] == 200
    pleased, team, urgency = (await api.ok(PATH, {"input": '{"text": "late"}', "questions": QUESTIONS}))[
        "answers"
    ]
    assert reply.nouls["pleased"].noul == pleased["probability"]
    assert (reply.choices["team"].choice, reply.choices["team"].confidence) == (
        team["choice"],
        team["confidence"],
    )
    assert reply.scores["urgency"].score == urgency["score"]
    assert reply.scores["urgency"].legend == dict(enumerate(LEVELS))


async def test_the_state_is_computed_once(api):
    questions = [{"type": "predicate", "instructions": f"{number}?"} for number in range(10)]
    usage = (await api.ok(PATH, {"input": "7" * 640, "questions": questions}))["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= 9 * 640


async def test_averaging_over_the_order(api):
    forward, backward = [await probabilities(api, choice(*values)) for values in ("abc", "cba")]
    assert forward != backward[::-1]
    averaged = await probabilities(api, choice(*"abc"), average_orders=True)
    assert averaged == pytest.approx(np.mean([forward, backward[::-1]], axis=0))


async def test_true_and_the_string_true_are_two_options(api):
    [answer] = (await api.ok(PATH, {"input": "x", "questions": [choice(True, "true")]}))["answers"]
    assert [entry["value"] for entry in answer["probabilities"]] == [True, "true"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"questions": [choice("a", "a")]}, "same option twice"),
        ({"questions": [choice("a")]}, "takes 2 to"),
        ({"questions": [choice(*map(str, range(256)))]}, "not 256"),
        ({"questions": [choice("a", "b")] * 401}, "at most 400"),
        ({"input": "7" * 1024}, "context length is 1024"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "not images"),
    ],
)
async def test_nothing_is_truncated(api, body, words):
    status, reply = await api.post(PATH, {"input": "x", "questions": QUESTIONS} | body)
    assert status == 400
    assert words in reply["error"]["message"]


def test_gemma_has_255_codes(gemma):
    assert (len(gemma.card.codes), gemma.card.codes[25:27]) == (255, ("Z", "AA"))


def decide(engine, prompt=(2, 9, 8)):
    engine.add(Request("a", prompt, 0, question=Question(3)))
    [event] = engine.step()
    return np.array(event.decision.probabilities)


@pytest.fixture
def load_with_head(tiny, tiny_model, tmp_path):
    """A trained head that is the model's own rows, with the first two swapped."""
    codes = find_codes(tiny.card.tokenizer)

    def load(width=96, **changes):
        settings = {
            "format_id": "d3-code-readout-v1",
            "codes": list(codes),
            "token_ids": list(codes.values()),
        }
        settings |= {
            "temperature": 2,
            "attention_mode": "causal",
            "pooling": "last",
            "max_length": 50,
        } | changes
        (tmp_path / "decision_config.json").write_text(json.dumps(settings))
        weight = tiny._model.code_head.weights[[1, 0, *range(2, len(codes))], :width]
        save_file({"weight": np.ascontiguousarray(weight)}, tmp_path / "readout.safetensors")
        return Engine.load(tiny_model("gemma-27b-like"), precision="q8", decision_head=str(tmp_path))

    return load


def test_a_trained_head_replaces_the_rows_and_the_temperature(tiny, load_with_head):
    engine, roots = load_with_head(), np.sqrt(decide(tiny))[[1, 0, 2]]
    assert decide(engine) == pytest.approx(roots / roots.sum())
    assert engine.card.fingerprint != tiny.card.fingerprint
    with pytest.raises(RequestError, match="reads 50 tokens"):
        decide(engine, (7,) * 51)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"width": 64}, "its weight is"),
        ({"token_ids": [1]}, "token_ids"),
        ({"attention_mode": "full"}, "causal"),
        ({"temperature": None}, "Cannot read"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(load_with_head, changes, words):
    with pytest.raises(ModelError, match=words):
        load_with_head(**changes)


def test_a_plain_request_is_unchanged_beside_decisions(tiny):
    plain = Request("plain", (2, 9, 8), 9, logprobs=1)
    questions = [Request(str(n), (2, 9, n), 0, question=Question(2, n % 2 == 0)) for n in range(5)]
    assert run(tiny, *questions, plain)[-1] == run(tiny, plain)[0]
