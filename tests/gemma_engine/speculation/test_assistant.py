import pytest

from gemma_engine import Engine, ModelError
from gemma_engine.loading import load_weights, open_checkpoint
from gemma_engine.speculation.guesses import Guesses
from gemma_engine.types import Request, Sampling
from tests.conversions import write_converted
from tests.gemma_engine.running import GREEDY, answer, run
from tests.goldens import load_golden
from tests.tiny_models import ASSISTANT

TARGET = "gemma-e2b-like"
TOKENS = tuple(load_golden(TARGET)["tokens"])


@pytest.fixture(scope="module")
def engine(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gemma_engine.speculation.loading.draft_precision", lambda _: "bf16")
        engine = Engine.load(
            tiny_model(TARGET), draft_model=tiny_model(ASSISTANT), step_tokens=48, bf16_dots=False
        )
    engine._model.draft._cost = -1  # it guesses, however badly that has gone
    return engine


def test_it_guesses_as_transformers_does_alone_or_in_a_batch(engine, monkeypatch):
    seen, add = {}, Guesses.add

    def record(guesses, scores, vocab_size):
        seen.setdefault(id(guesses), (guesses, []))[1].append((scores.token, float(scores.logits[0])))
        add(guesses, scores, vocab_size)

    monkeypatch.setattr(Guesses, "add", record)
    monkeypatch.setattr("gemma_engine.speculation.SPARE_ROWS", 64)
    golden = load_golden("gemma4")["guesses"]
    for lengths in ([120], [5, 31, 32], [33, 48]):
        seen.clear()
        run(engine, *(Request(str(n), TOKENS[:n], 6, GREEDY, ignore_eos=True) for n in lengths))
        for length, (_, guesses) in zip(lengths, seen.values(), strict=True):
            tokens, logits = zip(*guesses[:4], strict=True)
            assert list(tokens) == golden[str(length)]["tokens"]
            assert logits == pytest.approx(golden[str(length)]["logits"], abs=0.01)


def test_the_text_is_unchanged_and_so_are_the_guesses_after_right_ones(engine, tiny_model, monkeypatch):
    plain = Engine.load(tiny_model(TARGET), speculation=False, step_tokens=48, bf16_dots=False)
    request = Request("a", TOKENS[:40], 60, Sampling(), logprobs=1, ignore_eos=True)
    [expected] = run(plain, request)
    assert engine.card.fingerprint == plain.card.fingerprint

    def first_guesses(rights):
        """Two random models never agree, so that many guesses a step are put right."""
        found = {}

        def add(guesses, scores, _):
            made = engine._model.draft._drafts["a", 0].known - len(request.prompt)
            found.setdefault(made, scores.logits[0])
            guesses.tokens.append(
                expected.tokens[made + len(guesses.tokens)] if len(guesses.tokens) < rights else 0
            )

        monkeypatch.setattr(Guesses, "add", add)
        assert answer(run(engine, request)[0]) == answer(expected)
        return found

    one_by_one, in_fours = first_guesses(0), first_guesses(3)
    assert list(in_fours) == list(range(1, 59, 4))
    assert in_fours.items() < one_by_one.items()


def test_the_converted_assistant_is_the_same(tiny_model, tmp_path):
    original = open_checkpoint(str(tiny_model(ASSISTANT)))
    converted = open_checkpoint(str(write_converted(ASSISTANT, tiny_model(ASSISTANT), tmp_path / "a.gguf")))
    assert converted.config == original.config
    assert load_weights(converted, "q8").digest == load_weights(original, "q8").digest


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("qwen3", "it reads a model of width 96, not 128"),
        ("gemma-12b-like", "keys and values of another shape"),
    ],
)
def test_an_assistant_for_another_model_is_refused(tiny_model, target, cause):
    with pytest.raises(ModelError, match=cause):
        Engine.load(tiny_model(target), draft_model=tiny_model(ASSISTANT))


def test_an_assistant_cannot_be_served_alone(tiny_model):
    with pytest.raises(ModelError, match="Give it as --draft-model"):
        Engine.load(tiny_model(ASSISTANT))
