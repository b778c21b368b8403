"""Gemma 4's markers, and its chat format for checkpoints that have no template, such as Orbax's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from gemma_engine.errors import RequestError
from gemma_engine.models.gemma4.tool_schemas import plain_tools
from gemma_engine.text import Call, ChatOptions, Message
from gemma_engine.text.chat import MARKS, ChatFormat, trimmed
from gemma_engine.text.markup import CallSyntax, Markup, ThoughtSyntax

_TOOL_MARKERS = (
    "<|tool>",
    "<tool|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)
SPECIAL_TOKENS = {
    **{piece: token for token, piece in enumerate(("<pad>", "<eos>", "<bos>", "<unk>", "<mask>"))},
    **{piece: token for token, piece in enumerate(_TOOL_MARKERS, 46)},
    **{"<|think|>": 98, "<|channel>": 100, "<channel|>": 101, "<|turn>": 105, "<turn|>": 106},
    **{"<|image>": 255_999, "<|image|>": 258_880, "<image|>": 258_882},
    **{"<|audio>": 256_000, "<|audio|>": 258_881, "<audio|>": 258_883},
}
TURN_MARKERS = ("<|turn>", "<turn|>")

THOUGHTS = ThoughtSyntax("<|channel>", "thought\n", "<channel|>")
CALLS = CallSyntax("<|tool_call>", "call:", "", "", "<tool_call|>", separator="", quote='<|"|>')
MARKUP = Markup(THOUGHTS, CALLS, other_markers=(*SPECIAL_TOKENS, "<|video|>"))

_OPEN_THOUGHT = THOUGHTS.open + THOUGHTS.label
_value = CALLS.write_value


@dataclass(frozen=True)
class Gemma4Format:
    """Results of calls stay inside the model's turn, and only thoughts since the user last spoke are kept."""

    writes_empty_thought: bool  # where thinking is off, as the sizes from 12B up were tuned to find

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        text = "<bos>"
        system = messages[0].content.strip() if messages[0].role == "system" else None
        if options.thinking or options.tools or system is not None:
            tools = "".join(f"<|tool>{_declaration(tool['function'])}<tool|>" for tool in options.tools)
            switch = "<|think|>\n" if options.thinking else ""
            text += f"<|turn>system\n{switch}{system or ''}{tools}<turn|>\n"

        turns = list(_with_results(messages[system is not None :]))
        last_user = max((index for index, (turn, _) in enumerate(turns) if turn.role == "user"), default=-1)
        is_model = [turn.role == "assistant" for turn, _ in turns] + [False]
        for index, (turn, results) in enumerate(turns):
            if not (is_model[index] and is_model[index - 1]):
                text += f"<|turn>{'model' if is_model[index] else turn.role}\n"
            if turn.thinking and (
                index > last_user or (turn.calls and options.variables.get("preserve_thinking"))
            ):
                text += f"{_OPEN_THOUGHT}{turn.thinking}\n{THOUGHTS.close}"
            text += "".join(map(_call, turn.calls)) + "".join(_result(turn, each) for each in results)
            text += trimmed(turn.content)
            is_waiting = results and not turn.content.strip() and index == len(turns) - 1
            if turn.calls and not results:
                text += "<|tool_response>"
            elif not (is_waiting or (is_model[index] and is_model[index + 1])):
                text += "<turn|>\n"

        if turns and turns[-1][0].calls:  # the model's turn goes on
            return text + (_OPEN_THOUGHT if options.thinking and turns[-1][1] else "")
        is_empty = self.writes_empty_thought and not options.thinking
        return text + "<|turn>model\n" + (_OPEN_THOUGHT + THOUGHTS.close if is_empty else "")


@dataclass(frozen=True)
class Gemma4Chat:
    """Hands a template only what it can render. `for_agents` takes over where that template is faulty."""

    own: ChatFormat
    for_agents: Gemma4Format | None = None

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        messages = [part for message in messages for part in _text_before_calls(message)]
        goes_on = any(first.role == second.role == "assistant" for first, second in pairwise(messages))
        is_agents = options.tools or goes_on or any(message.calls for message in messages)
        chat_format = self.for_agents if is_agents and self.for_agents else self.own
        return chat_format.render(messages, replace(options, tools=list(plain_tools(options.tools))))


def mended(template: ChatFormat) -> ChatFormat:
    """Google's earlier templates lose the model's turn around a result, or give the result one of its own.

    A template that also differs in a plain chat is a fine-tune's, which knows its own format.
    """
    question = [Message("user", "?")]
    exchange = [
        *question,
        Message("assistant", "First."),
        Message("assistant", "", calls=[Call("f", {})]),
        Message("tool", "!"),
        *question,
    ]
    try:
        plain = template.render(question, ChatOptions())
        with_tools = template.render(exchange, ChatOptions())
    except RequestError:
        return Gemma4Chat(template)
    built_in = Gemma4Format(writes_empty_thought=plain.endswith(THOUGHTS.close))
    is_googles = plain == built_in.render(question, ChatOptions()) or "<|turn>tool\n" in with_tools
    is_faulty = with_tools != built_in.render(exchange, ChatOptions())
    return Gemma4Chat(template, built_in if is_googles and is_faulty else None)


def _text_before_calls(message: Message) -> list[Message]:
    """In one message, the template would put the text after the calls' results, and end the turn there."""
    if not (message.calls and message.content.strip()):
        return [message]
    return [replace(message, calls=()), replace(message, content="", thinking="")]


def _with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, Sequence[Message]]]:
    starts = [index for index, message in enumerate(messages) if message.role != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        yield messages[start], messages[start + 1 : end]


def _call(call: Call) -> str:
    return CALLS.write(call.name, _value(call.arguments))


def _result(turn: Message, result: Message) -> str:
    name = turn.calls[result.answers].name
    value = _value({"value": MARKS.sub("", result.content)})
    return f"<|tool_response>response:{name}{value}<tool_response|>" + "".join(MARKS.findall(result.content))


def _declaration(function: Mapping[str, Any]) -> str:
    fields = {"description": _value(function.get("description", ""))}
    if schema := function.get("parameters"):
        described = {"properties": _properties(schema["properties"])} if schema.get("properties") else {}
        fields["parameters"] = _braces(described | _required(schema) | {"type": _value("OBJECT")})
    return f"declaration:{function['name']}{_braces(fields)}"


def _properties(properties: Any) -> str:
    names = sorted(properties, key=str.lower) if isinstance(properties, dict) else []
    return _braces(
        {name: _property(properties[name] if isinstance(properties[name], dict) else {}) for name in names}
    )


def _property(schema: dict[str, Any]) -> str:
    """Only these keywords, in this order, are what the model has seen."""
    kind = str(schema.get("type", "")).upper()
    fields = {}
    if schema.get("description"):
        fields["description"] = _value(str(schema["description"]))
    if kind == "STRING" and schema.get("enum"):
        fields["enum"] = _value(schema["enum"], quotes_keys=True)
    if kind == "ARRAY" and isinstance(items := schema.get("items"), dict) and items:
        keys = (key for key in sorted(items, key=str.lower) if items[key] is not None)
        fields["items"] = _braces({key: _item_field(key, items[key]) for key in keys})
    if schema.get("nullable"):
        fields["nullable"] = "true"
    if kind == "OBJECT":
        others = {key: schema[key] for key in schema.keys() - {"description", "type", "required", "nullable"}}
        fields |= {"properties": _properties(schema.get("properties", others))} | _required(schema)
    return _braces(fields | {"type": _value(kind)})


def _item_field(key: str, value: Any) -> str:
    if key == "type":
        value = [str(each).upper() for each in value] if isinstance(value, list) else str(value).upper()
    return _properties(value) if key == "properties" else _value(value, quotes_keys=True)


def _required(schema: Mapping[str, Any]) -> dict[str, str]:
    return {"required": _value(schema["required"])} if schema.get("required") else {}


def _braces(fields: Mapping[str, str]) -> str:
    return "{" + ",".join(f"{key}:{text}" for key, text in fields.items()) + "}"
