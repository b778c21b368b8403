"""Clients of a simulated service. Its models repeat the prompt, and each has a fingerprint of its own."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager


async def ask(api, model, tokens=4):
    """Gives the fingerprint, once the text has been checked."""
    *chunks, end = await api.events("/v1/completions", {"model": model, "prompt": "ab", "max_tokens": tokens})
    assert end == "[DONE]", end
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == ("ab" * tokens)[:tokens]
    return chunks[-1]["system_fingerprint"]


async def begin(service, model, tokens=240):
    """A reply that is under way."""

    def num_generating():
        return sum(each.status().phase == "generating" for each in service.fleets[0].requests.values())

    before = num_generating()
    reply = asyncio.create_task(ask(service.api, model, tokens))
    await service.until(lambda: num_generating() > before)
    return reply


@asynccontextmanager
async def traffic(service, *models):
    """On every router, and /health too. Gives the fingerprints that each model has had, in order."""
    seen = defaultdict(dict)
    is_over = False

    async def repeat(api, model):
        while not is_over:
            seen[model][await ask(api, model, tokens=12)] = None

    async def check_health(api):
        while not is_over:
            assert (await api.get("/health"))[0] == 200
            await asyncio.sleep(0.2)

    async with asyncio.TaskGroup() as group:
        for api in service.apis:
            group.create_task(check_health(api))
            for model in models:
                group.create_task(repeat(api, model))
        await asyncio.sleep(1)
        yield seen
        await asyncio.sleep(3)
        is_over = True
