"""Requests that between them use every protocol, and whatever a served model can do."""

import base64
import io
import itertools
import random
from typing import Any

from PIL import Image

Json = dict[str, Any]
Request = tuple[str, Json]  # a route and a body

_COMPLETIONS: tuple[Json, ...] = (
    {},
    {"n": 2, "temperature": 0.8, "presence_penalty": 1},
    {"service_tier": "flex"},
    {"structured_outputs": {"regex": "([a-z]{2,8} ){99}"}, "ignore_eos": False},
    {"echo": True, "logprobs": 3},
    {"guidance_scale": 1.5, "negative_prompt": "A note:"},
    {"lens": {"layers": [1], "top_k": 2}, "interventions": [{"kind": "steer", "target": "a", "alpha": 0.02}]},
    {"prompt": "The kite rose over the hill, and fell. " * 24, "temperature": 0},
    {"workspace_off": "medium"},
)
_TOOL = {"type": "function", "name": "note", "parameters": {"properties": {"text": {"type": "string"}}}}


def mixed_requests(plain: Json, entry: Json, adapters: list[str]) -> list[Request]:
    """Variations on a `plain` completion, for the model whose `entry` in /v1/models this is."""
    text = plain["prompt"]
    limit = plain["max_tokens"]
    question = [{"role": "user", "content": text}]
    chat = {"messages": question, "max_tokens": limit, "ignore_eos": True}
    requests = [("/v1/completions", plain | feature) for feature in _COMPLETIONS]
    requests += [
        ("/v1/chat/completions", chat | {"chat_template_kwargs": {"enable_thinking": True}}),
        ("/v1/messages", {"messages": question, "max_tokens": limit, "thinking": {"type": "adaptive"}}),
        ("/v1/responses", {"input": text, "max_output_tokens": limit}),
        (
            "/v1/responses",
            {"input": text, "max_output_tokens": limit, "tools": [_TOOL], "tool_choice": "required"},
        ),
    ]
    if "image" in entry.get("input_modalities", ()):
        requests += [("/v1/chat/completions", chat | {"messages": [_about(angle)]}) for angle in (0, 90)]
    names = itertools.cycle([entry["id"], *adapters])
    return [
        (route, body | {"model": next(names), "seed": seed}) for seed, (route, body) in enumerate(requests)
    ]


def long_requests(plain: Json) -> list[Request]:
    """Of 1,600 tokens, so that computing one again cannot go unnoticed."""
    features: tuple[Json, ...] = ({}, {"n": 2, "temperature": 0.8}, {"logprobs": 2, "service_tier": "flex"})
    prompts = (random.Random(seed).choices(range(10, 250), k=1600) for seed in itertools.count())
    return [("/v1/completions", plain | feature | {"prompt": next(prompts)}) for feature in features]


def _about(angle: int) -> Json:
    Image.linear_gradient("L").rotate(angle).save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", "detail": "low"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is this?"}]
    return {"role": "user", "content": parts}
