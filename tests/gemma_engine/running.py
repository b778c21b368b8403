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
