"""Has a change altered any reply? python -m loadtest.replay FILE [--url URL]

Sends a running service a fixed mix of requests, all at once. If FILE does not exist, the replies are recorded
in it. Otherwise they must equal those that it holds, bit for bit.
"""

import argparse
import asyncio
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
TEXT = "The ferry left the harbour at ten past six, because a farmer had turned up with forty sheep. "
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it cold in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CALLED = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "1", "content": "-3"}]
FEATURES: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9, "n": 2},
    {"top_k": 0, "top_p": 0.8, "min_p": 0.01},
    {"top_k": 0, "top_p": 1, "frequency_penalty": 0.7, "repetition_penalty": 1.2, "min_tokens": 5},
    {"logit_bias": {"400": 30}, "stop": ["e "]},
    {"structured_outputs": {"regex": "([a-f]{3}, ){3}end"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
    {"guidance_scale": 1.5},
    {"lens": {"type": "logit", "layers": [0, 2], "prompt_positions": 3, "pinned": ["a"]}},
    {"interventions": [{"kind": "steer", "target": "q", "alpha": 0.2, "lens": "logit"}]},
    {"interventions": [{"kind": "swap", "source": "a", "target": "z"}], "lens": {}, "guidance_scale": 2},
]


def requests() -> Iterator[tuple[str, dict[str, Any]]]:
    for seed, feature in enumerate(FEATURES):
        body = {"seed": seed, "max_tokens": 12} | feature
        yield COMPLETIONS, body | {"prompt": TEXT * (1 + seed % 2), "negative_prompt": "Once"}
        yield CHAT, body | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3}
    body = {"seed": 0, "max_tokens": 48}
    yield COMPLETIONS, body | {"prompt": [TEXT, TEXT[:30]], "echo": True, "logprobs": 2}
    # Token ids, so that it passes a window of 512 in any vocabulary.
    yield COMPLETIONS, body | {"prompt": [300 + index * 7 % 200 for index in range(600)], "logprobs": 1}
    yield CHAT, body | {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "required"}
    yield CHAT, body | {"messages": MESSAGES + CALLED, "tools": TOOLS}
    question = {"type": "predicate", "instructions": "Is it about a boat?"}
    yield "/v1/decisions", {"input": TEXT, "questions": [question], "code_mass": True, "average_orders": True}
    yield "/v1/systemone", {"state": TEXT, "questions": {"boat": question | {"type": "noul"}}}


async def replies(url: str) -> list[Any]:
    async def ask(route: str, body: dict[str, Any]) -> Any:
        async with http.post(route, json=body) as response:
            reply = await response.json()
        if not response.ok:
            raise RuntimeError(f"{body} was refused: {reply}")
        return reply.get("answers") or reply["choices"]

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as http:
        return await asyncio.gather(*(ask(*request) for request in requests()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    ours = asyncio.run(replies(args.url))
    if not args.file.exists():
        args.file.write_text(json.dumps(ours))
        return print(f"Recorded {len(ours)} replies.")
    recorded = json.loads(args.file.read_text())
    changed = [request for request, new, old in zip(requests(), ours, recorded, strict=True) if new != old]
    print(*changed, f"{len(ours) - len(changed)} of {len(ours)} replies are identical.", sep="\n")
    raise SystemExit(bool(changed))


if __name__ == "__main__":
    main()
