"""The HTTP clients. They share the servers' cores, so they only store bytes until the clock has stopped."""

import asyncio
import json
import time
from dataclasses import dataclass

import aiohttp

from loadtest.race import RaceError
from loadtest.race.rows import SAMPLING

REPLY_TIMEOUT = 3600  # seconds; the longest prompts take many minutes on a small machine

Arrivals = list[tuple[float, bytes]]


@dataclass(frozen=True)
class Reply:
    """Times are seconds since the requests were sent."""

    first_token: float
    last_token: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


def complete_together(url: str, prompts: list[list[int]], max_tokens: int) -> list[Reply]:
    options = {
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **SAMPLING,
    }
    bodies = [json.dumps({"prompt": prompt, "seed": seed, **options}) for seed, prompt in enumerate(prompts)]
    try:
        streams = asyncio.run(_post_all(f"{url}/v1/completions", bodies))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RaceError(f"a request failed: {error!r}") from error
    return [read_reply(arrivals) for arrivals in streams]


async def _post_all(url: str, bodies: list[str]) -> list[Arrivals]:
    async def post(body: str) -> Arrivals:
        async with session.post(url, data=body) as response:
            if response.status != 200:
                raise RaceError(f"the server answered {response.status}: {await response.text()}")
            return [(time.perf_counter() - start, data) async for data in response.content.iter_any()]

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=REPLY_TIMEOUT),
    ) as session:
        start = time.perf_counter()
        return await asyncio.gather(*map(post, bodies))


def read_reply(arrivals: Arrivals) -> Reply:
    """Read a stream of server-sent events, which the network may have cut anywhere."""
    token_times = []
    usage = None
    unfinished = b""
    for seconds, data in arrivals:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RaceError(f"a stream ended with an error: {event['error']}")
            usage = event.get("usage") or usage
            if any(choice["text"] or choice.get("finish_reason") for choice in event["choices"]):
                token_times.append(seconds)
    if usage is None or not token_times:
        raise RaceError("a stream ended without its tokens or its usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Reply(token_times[0], token_times[-1], usage["prompt_tokens"], usage["completion_tokens"], cached)
