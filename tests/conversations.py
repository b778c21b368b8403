"""Chats, as a client would send them, that between them take every branch of a chat template."""

import copy
import hashlib
import json


def tool(name, description, properties, required=()):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def calling(*calls, **fields):
    functions = ({"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls)
    calls = [{"id": f"id{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def result(number, content):
    return {"role": "tool", "tool_call_id": f"id{number}", "content": content}


def say(role, content, **fields):
    return {"role": role, "content": content} | fields


STOP = {"type": "object", "properties": {"town": {"type": "string"}, "Nights": {"type": "integer"}}}
TOOLS = [
    tool(
        "weather",
        'Says "how" it is <outside>.\nZürich too.',
        {
            "unit": {"type": "string", "enum": ["°C", "°F"]},
            "city": {"description": "Where", "type": "string"},
        },
        ["city"],
    ),
    tool(
        "plan.trip",
        "",
        {
            "type": {"type": "string", "nullable": True},
            "stops": {"type": "array", "items": STOP | {"required": ["town"], "additionalProperties": False}},
            "first": STOP | {"description": "d", "required": ["town"]},
            "tags": {"type": "array", "items": {"type": ["string", "null"], "enum": ["a", None]}},
            "budget": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "either": {"type": ["string", "null"]},
            "free": {"type": "object"},
        },
    ),
    {"function": {"name": "now"}, "type": "function"},
]
TRIP = {"stops": [{"town": 'a "b"\n\\', "Nights": 2}], "budget": None, "Zeal": 1.5e-7, "open": [True, {}]}
SYSTEM, ASK = say("system", " Be brief.\n"), say("user", "Weather in 東京?  Thanks\t😀 ")
THOUGHT = {"reasoning_content": "Let me see.\n\n1. Look it up."}
TWO_CALLS = calling(("weather", {"unit": "°C", "city": "東京"}), ("plan.trip", TRIP), **THOUGHT)
RESULTS = [result(0, " 21 "), result(1, '{"ok": true}')]

CHATS = {
    "one turn": ([say("user", "Hi")], []),
    "system": ([SYSTEM, ASK], []),
    "turns": (
        [ASK, say("assistant", " Fine.\n", **THOUGHT), SYSTEM, say("user", "And"), say("user", "now?")],
        [],
    ),
    "two replies": ([ASK, say("assistant", "a"), say("assistant", "b"), ASK], []),
    "tools": ([ASK], TOOLS),
    "results": ([SYSTEM, ASK, TWO_CALLS, *RESULTS], TOOLS),
    "text and a call": ([ASK, calling(("now", {}), content="One moment."), result(0, "noon")], TOOLS),
    "two rounds": ([ASK, TWO_CALLS, *RESULTS, calling(("now", {}), **THOUGHT), result(0, "")], TOOLS),
    "after the answer": ([ASK, TWO_CALLS, *RESULTS, say("assistant", "Warm.", **THOUGHT), ASK], TOOLS),
    "interrupted": ([ASK, TWO_CALLS, *RESULTS, ASK], []),
}
VARIABLES = ({}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True})
TEMPLATES = ("gemma4_v5", "gemma4_v10", "qwen3", "qwen2_5")  # as trl names them


def as_meant(messages, tools):
    """What Gemma 4's template must be given for that chat: no unions, and a call's text before it."""
    messages = copy.deepcopy(messages)
    tools = copy.deepcopy(tools)
    if tools:
        properties = tools[1]["function"]["parameters"]["properties"]
        properties["tags"]["items"] = {"type": "string", "nullable": True, "enum": ["a", None]}
        properties["budget"] = {"type": "number", "nullable": True}
        properties["either"] = {"type": "string", "nullable": True}
    if messages[1:] and messages[1].get("content") == "One moment.":
        messages[1:2] = [say("assistant", "One moment."), calling(("now", {}))]
    return messages, tools


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
