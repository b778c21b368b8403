from gemma_engine.spec import Sampling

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
