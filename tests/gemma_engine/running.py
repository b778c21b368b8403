import numpy as np

from gemma_engine.types import Request, Sampling

GREEDY = Sampling(temperature=0)


def run(engine, *requests):
    """Each request's events, joined into one."""
    for request in requests:
        engine.add(request)
    replies = drain(engine)
    return [replies[request.id] for request in requests]


def drain(engine):
    replies = engine.run_until_idle()
    assert engine.stats.free_pages == engine.stats.pages
    return replies


def answer(reply):
    """All that must not depend on the load."""
    return reply.tokens, reply.logprobs, reply.prompt_logprobs, reply.columns, reply.finish_reason


def prompt_errors(engine, golden, **fields):
    (reply,) = run(
        engine, Request("a", tuple(golden["tokens"]), 0, logprobs=0, prompt_logprobs=True, **fields)
    )
    assert (reply.tokens, reply.finish_reason) == ([], "length")
    return np.abs(np.array([logprob.value for logprob in reply.prompt_logprobs]) - golden["logprobs"])


def greedy(engine, golden):
    prompt = tuple(golden["tokens"][: golden["greedy_prompt_length"]])
    return run(engine, Request("a", prompt, 16, GREEDY, ignore_eos=True))[0].tokens


def errors_against(golden, engine, prompt):
    """Each token of the reply is a request of its own, so all but the first follow a prefix hit."""
    errors = []
    for count, (tokens, expected) in enumerate(zip(golden["tokens"], golden["logprobs"], strict=True)):
        given = prompt.tokens + tuple(golden["reply"][:count])
        (reply,) = run(engine, Request("a", given, 1, logprobs=20, spans=prompt.spans, media=prompt.media))
        assert not count or reply.cached_tokens > len(prompt.tokens) - 17
        errors += [
            dict(reply.logprobs[0].top)[token] - value for token, value in zip(tokens, expected, strict=True)
        ]
    return np.abs(errors)
