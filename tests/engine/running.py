from gemma_engine.spec import Sampling, TokenEvent

GREEDY = Sampling(temperature=0)


def run(engine, *requests):
    """Each request's events, joined into one."""
    for request in requests:
        engine.add(request)
    replies = drain(engine)
    return [replies[request.id] for request in requests]


def drain(engine):
    replies = {}
    while engine.busy:
        for event in engine.step():
            reply = replies.setdefault(event.request_id, TokenEvent(event.request_id))
            reply.tokens += event.tokens
            reply.logprobs += event.logprobs
            reply.prompt_logprobs += event.prompt_logprobs
            reply.finish_reason, reply.error = event.finish_reason, event.error
            reply.cached_tokens = event.cached_tokens
    assert engine.stats.free_pages == engine.stats.pages
    return replies


def answer(reply):
    """All that must not depend on the load."""
    return reply.tokens, reply.logprobs, reply.prompt_logprobs, reply.finish_reason
