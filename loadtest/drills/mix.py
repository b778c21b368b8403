"""Requests that between them use every protocol, and whatever the served models can do."""

import base64
import io
import itertools
import random
from typing import Any

from PIL import Image

from gemma_engine.text import Tokenizer
from loadtest.sounds import noise

Json = dict[str, Any]
Request = tuple[str, Json]  # a route and a body

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
OLLAMA = "/api/chat"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
BUDGET = "thinking_token_budget"

_STORED_TOKENS = 800  # enough for the prefix store, in a context of 1,024
_FEATURES: tuple[Json, ...] = (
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
# It has no index, which PDFium makes for itself.
_PDF = b"""%PDF-1.4
1 0 obj << /Type /Catalog /Pages 2 0 R >> endobj
2 0 obj << /Type /Pages /Count 1 /Kids [3 0 R] >> endobj
3 0 obj << /Type /Page /Parent 2 0 R /MediaBox [0 0 200 200] /Contents 4 0 R
/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >> >> endobj
4 0 obj << /Length 39 >> stream
BT /F 14 Tf 20 100 Td (Total: 12) Tj ET
endstream endobj
trailer << /Root 1 0 R >>
"""


def mixed_requests(plain: Json, models: dict[str, Json]) -> list[Request]:
    """Variations on a `plain` completion. `models` are the entries of /v1/models, by their ids."""
    base = plain["model"]
    requests = [(COMPLETIONS, plain | feature) for feature in _FEATURES]
    requests += [(COMPLETIONS, plain | {"prompt": _tokens(seed, _STORED_TOKENS)}) for seed in range(3)]
    requests += _chats(plain["prompt"], plain["max_tokens"])
    requests += _with_files(models[base].get("input_modalities", []), plain["max_tokens"])
    names = itertools.cycle([base, *(name for name, entry in models.items() if entry.get("parent") == base)])
    requests = [
        (route, body | {"model": next(names), "seed": seed}) for seed, (route, body) in enumerate(requests)
    ]
    texts = [plain["prompt"] * count for count in range(1, 5)]
    embedders = (name for name, entry in models.items() if "dimensions" in entry)
    return requests + [(EMBEDDINGS, {"model": name, "input": texts}) for name in embedders]


def long_requests(plain: Json) -> list[Request]:
    """Of 1,600 tokens, so that computing one again cannot go unnoticed."""
    features: tuple[Json, ...] = ({}, {"n": 2, "temperature": 0.8}, {"logprobs": 2, "service_tier": "flex"})
    return [
        (COMPLETIONS, plain | feature | {"prompt": _tokens(seed, 1600)})
        for seed, feature in enumerate(features)
    ]


def endless_thought(plain: Json, tokenizer: Tokenizer) -> Request:
    """Even a random model opens one thought, and only the budget can close it."""
    assert tokenizer.thoughts
    opening, closing = map(tokenizer.special_id, (tokenizer.thoughts.open, tokenizer.thoughts.close))
    thinking = {"reasoning_effort": "low", BUDGET: plain["max_tokens"] // 2}
    forcing = {"logit_bias": {opening: 100, closing: -100}, "repetition_penalty": 100, "ignore_eos": True}
    common = {name: plain[name] for name in ("model", "seed", "max_tokens")}
    return CHAT, common | thinking | forcing | {"messages": [{"role": "user", "content": plain["prompt"]}]}


def _chats(text: str, limit: int) -> list[Request]:
    question = {"messages": [{"role": "user", "content": text}]}
    response = {"input": text, "max_output_tokens": limit}
    return [
        (CHAT, question | {"max_tokens": limit, "ignore_eos": True, "reasoning_effort": "low"}),
        ("/v1/messages", question | {"max_tokens": limit, "thinking": {"type": "adaptive"}}),
        ("/v1/responses", response),
        ("/v1/responses", response | {"tools": [_TOOL], "tool_choice": "required"}),
        (OLLAMA, question | {"options": {"seed": 0, "num_predict": limit}, "logprobs": True}),
    ]


def _with_files(senses: list[str], limit: int) -> list[Request]:
    pdf = {"file_data": f"data:application/pdf;base64,{_base64(_PDF)}"}
    parts: list[Json] = [{"type": "file", "file": pdf}]
    requests: list[Request] = []
    if "image" in senses:
        parts += [_picture(0), _picture(90), {"type": "file", "file": pdf | {"detail": "low"}}]
    if "audio" in senses:
        parts.append({"type": "input_audio", "input_audio": {"data": _base64(noise(2, seed=0))}})
        requests.append((TRANSCRIPTIONS, {"file": noise(5, seed=0), "max_tokens": limit, "temperature": 1}))
    for part in parts:
        message = {"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}
        requests.append((CHAT, {"messages": [message], "max_tokens": limit, "ignore_eos": True}))
    return requests


def _tokens(seed: int, count: int) -> list[int]:
    return random.Random(seed).choices(range(10, 250), k=count)


def _picture(angle: int) -> Json:
    Image.linear_gradient("L").rotate(angle).save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{_base64(file.getvalue())}", "detail": "low"}
    return {"type": "image_url", "image_url": image}


def _base64(file: bytes) -> str:
    return base64.b64encode(file).decode()
