"""Random requests that mix every feature, for any of the four protocols."""

from tests.documents import file_part, pdf
from tests.pictures import blobs, user
from tests.recordings import audio_part, recorded, speech

PICTURES = blobs(0, 40, 30), blobs(1, 40, 30), blobs(2, 8, 200)
RECORDINGS = [recorded(speech(length)) for length in (9000, 33_000)]
PDFS = file_part(pdf("Total: 12"), detail="low"), file_part(pdf("One", "Two"))
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {"n": {"enum": [1, "x"]}}}}}]
PREFIXES = ("", "Once upon a time, and a very good time it was, ", "ab ab ab ab " * 8)
SCHEMA = {"properties": {"n": {"type": "integer"}, "tags": {"items": {"enum": ["x", "y"]}, "minItems": 4}}}
GRAMMARS = (
    {"structured_outputs": {"regex": "([a-f]{3}, ){9}end"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"type": "object"}}}},
)
EDITS = (
    {"kind": "steer", "target": "q", "alpha": 0.3},
    {"kind": "ablate", "source": "a", "lens": "logit"},
    {"kind": "swap", "source": "a", "target": "z", "layers": [1, 3], "lens": "logit"},
)
LONG_HISTORY = [{"role": role, "content": "So it goes. " * 5} for role in ("user", "assistant") * 80]
# What chance would seldom bring: turns that are dropped, and a loop in which every draft is right.
LOOPING = {"logit_bias": {"400": 100}, "repetition_detection": {"max_pattern_size": 2, "min_count": 50}}
RARE_REQUESTS = (
    ("/api/chat", {"messages": LONG_HISTORY[:-1], "stream": False, "options": {"seed": 0, "num_predict": 4}}),
    *(("/v1/completions", LOOPING | {"prompt": each, "seed": 0, "max_tokens": 60}) for each in "ab"),
)


def random_request(chance, card):
    """A route and a body."""
    text = chance.choice(PREFIXES) + "".join(chance.choices("abcdefgh ", k=chance.randint(1, 30)))
    body = maybe(chance, 0.5, {"model": chance.choice(list(card.adapters))})
    if chance.random() < 0.1:
        question = {"type": "predicate", "instructions": "So?"}
        return "/v1/decisions", body | {"input": text, "questions": [question]}
    body["seed"] = chance.randrange(100)
    if card.audio_tower and chance.random() < 0.1:
        return "/v1/audio/transcriptions", body | {"file": RECORDINGS[0], "temperature": 1, "max_tokens": 20}
    if chance.random() < 0.25:
        return agents_request(chance, text, body)
    body |= sampling_fields(chance) | lens_fields(chance, card)
    if chance.random() < 0.5:
        return completion_request(chance, text, body)
    return chat_request(chance, card, text, body)


def maybe(chance, share, fields):
    return fields if chance.random() < share else {}


def agents_request(chance, text, body):
    limit = chance.randint(1, 40)
    protocol = chance.choice(["responses", "messages", "ollama"])
    if protocol == "ollama":
        own = {
            "messages": [*LONG_HISTORY[: chance.choice([0, 2])], {"role": "user", "content": text}],
            "think": True,
        }
        options = {"seed": body["seed"], "num_predict": limit, "repeat_penalty": 1.1}
        return "/api/chat", body | own | {"options": options, "stream": False, "thinking_token_budget": 4}
    if protocol == "responses":
        tools = [{"type": "function", **TOOLS[0]["function"]}]
        own = {"input": text, "tools": tools, "tool_choice": "required", "max_output_tokens": limit}
        return "/v1/responses", {"model": "fake"} | body | own
    messages = [{"role": "user", "content": text}]
    return "/v1/messages", body | {
        "messages": messages,
        "max_tokens": limit,
        "thinking": {"type": "adaptive"},
    }


def sampling_fields(chance):
    fields = {"max_tokens": chance.randint(1, 40), "n": chance.choice([1, 1, 2, 3])}
    fields |= chance.choice([{}, {"temperature": 0}, {"top_k": 0, "top_p": 0.9}, {"presence_penalty": 1}])
    fields |= maybe(chance, 0.2, {"today": "2026-03-04"})
    fields |= maybe(chance, 0.2, {"min_p": 0.05, "repetition_penalty": 1.2})
    fields |= maybe(chance, 0.2, {"service_tier": "flex"})
    fields |= maybe(chance, 0.3, {"repetition_detection": {"max_pattern_size": 3, "min_count": 4}})
    endings = [{}, {"stop": ["e", " a"]}, {"min_tokens": 1, "stop_token_ids": [300]}]
    fields |= chance.choice(GRAMMARS if chance.random() < 0.3 else endings)
    # A reply that repeats itself, so that drafts are made, and most are right.
    return fields | maybe(chance, 0.25, {"logit_bias": {"400": 8}, "temperature": 0.7})


def lens_fields(chance, card):
    lens = {
        "type": chance.choice(["logit", "jacobian"] if card.lens.jacobian_layers else ["logit"]),
        "prompt_positions": chance.choice(["last", "all", 20]),
        "pinned": ["a"],
        "top_k": 2,
    }
    fields = maybe(chance, 0.3, {"lens": lens})
    fields |= maybe(chance, 0.3, {"interventions": chance.sample(EDITS, chance.randint(1, 2))})
    return fields | maybe(chance, 0.4, chance.choice([{"guidance_scale": 1.5}, {"workspace_off": "medium"}]))


def completion_request(chance, text, body):
    body |= maybe(chance, 0.4, {"logprobs": 2})
    body |= maybe(chance, 0.4, {"echo": True})
    return "/v1/completions", body | {"prompt": text, "negative_prompt": chance.choice(PREFIXES) or "-"}


def chat_request(chance, card, text, body):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    if card.tower and chance.random() < 0.6:
        messages[1] = user(chance.choice(PICTURES), text[-30:], detail="low")
        if chance.random() < 0.3:
            messages[1]["content"][0] = PDFS[0]
        if card.tower.two_way != "none":  # which must read an image in one step
            body.pop("workspace_off", None)
            body.get("lens", {})["prompt_positions"] = "last"
    elif chance.random() < 0.7:
        recordings = map(audio_part, RECORDINGS if card.audio_tower else ())
        messages[1] = user(text[-30:])
        messages[1]["content"].append(chance.choice([PDFS[1], *recordings]))
    body |= maybe(chance, 0.4, {"logprobs": True, "top_logprobs": 2})
    if thoughts := card.tokenizer.thoughts:
        liking = {card.tokenizer.special_id(thoughts.open): 6, card.tokenizer.special_id(thoughts.close): 4}
        body |= maybe(chance, 0.5, {"reasoning_effort": "low", "logit_bias": liking})
        body |= maybe(chance, 0.5, {"thinking_token_budget": chance.randint(0, 6)})
        # Tools make a prompt so long that two of it would not fit in the crowd's caches.
        if not body.keys() & {"min_tokens", "workspace_off", "guidance_scale"}:
            body |= maybe(chance, 0.5, {"tools": TOOLS, "tool_choice": chance.choice(["auto", "required"])})
    return "/v1/chat/completions", body | {"messages": messages, "show_schema": False}
