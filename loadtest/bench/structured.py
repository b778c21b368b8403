"""Whether constrained replies validate, and what constraining costs.

Each schema gets a batch of sampled replies. The same prompts then run free, for exactly as many tokens.
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import replace

import jsonschema

from gemma_engine import Engine
from gemma_engine.types import Request, TokenEvent
from loadtest.bench.schemas import SCHEMAS
from serve_app.api.core.conversation.prompt import chat_prompt
from serve_app.api.core.conversation.turns import Conversation, Turn
from serve_app.api.core.output_format import JsonFormat


def run(engine: Engine, requests: list[Request]) -> tuple[dict[str, TokenEvent], float]:
    start = time.perf_counter()
    for request in requests:
        engine.add(request)
    return engine.run_until_idle(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--replies", type=int, default=20, help="for each schema")
    args = parser.parse_args()
    engine = Engine.load(args.model, precision="q8")
    card = engine.card
    endings = Counter[str | None]()
    seconds = [0.0, 0.0]
    for schema in SCHEMAS:
        form = JsonFormat("schema", schema, strict=False, description="")
        prompt = chat_prompt(card, Conversation([Turn("user", "Give an example.")]), form, b"").tokens
        first = Request("", prompt, 64, card.defaults.sampling, grammar=f"start: {form.rule()}")
        run(engine, [replace(first, max_tokens=0, grammar=None)])  # both runs find the prompt cached
        requests = [replace(first, id=str(seed), seed=seed) for seed in range(args.replies)]
        replies, constrained = run(engine, requests)
        free = [
            replace(r, grammar=None, ignore_eos=True, max_tokens=len(replies[r.id].tokens)) for r in requests
        ]
        seconds = [seconds[0] + constrained, seconds[1] + run(engine, free)[1]]
        for reply in replies.values():
            endings[reply.finish_reason] += 1
            if reply.finish_reason == "stop":
                jsonschema.validate(json.loads(card.tokenizer.decode(reply.tokens[:-1])), schema)
    print(f"Endings: {dict(endings)}. Every `stop` validates.")
    print(f"Speed: {seconds[1] / seconds[0]:.0%} of unconstrained.")


if __name__ == "__main__":
    main()
