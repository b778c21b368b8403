"""A model's own chat template. It comes from a downloaded file, so it runs in a sandbox."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gemma_engine.errors import RequestError
from gemma_engine.text.chat import AUDIO, FIXED_DATE, IMAGE, MARKS, ChatOptions, Message, take_turns
from gemma_engine.text.template_loops import FILTERS, STEPS_VARIABLE, Calls, Steps, rewrite_loops

_PART_TYPES = {IMAGE: "image", AUDIO: "audio"}


@dataclass(frozen=True)
class JinjaFormat:
    source: str
    variables: Mapping[str, str]  # bos_token and the like
    start: str = ""  # what the model needs first, which a template for llama.cpp leaves to it

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        instructions = [message.content.strip() for message in messages if message.role == "system"]
        variables: dict[str, Any] = {
            "tools": list(options.tools) or None,
            "documents": None,
            STEPS_VARIABLE: Steps(),
        }
        variables |= {"add_generation_prompt": True, **self.variables}
        if taken := options.variables.keys() & {"messages", *variables}:
            raise RequestError(f"{min(taken)} is set by the server: leave it out", "chat_template_kwargs")
        variables = _date_variables(options.today or date.today()) | dict(options.variables) | variables
        text = None
        for form in _forms(messages):
            try:
                text = _compile(self.source).render(variables, messages=[self._fields(each) for each in form])
            except RequestError:
                raise
            except Exception as error:  # a template is a program, and can fail in any way
                text = None
                problem = str(error).encode(errors="ignore").decode()
            if text is not None and _shows_all(text, instructions):
                break
        if text is None:
            raise RequestError(
                f"the model's chat template cannot render these messages: {problem}", "messages"
            )
        return text if text.startswith(self.start) else self.start + text

    def _fields(self, message: Message) -> dict[str, Any]:
        """A template that knows nothing of images or recordings gets their places as part of the text."""
        marks = {mark for mark in _PART_TYPES if mark in message.content}
        in_parts = self._needs_parts or (marks and marks <= self._shown_marks)
        return _fields(message) | ({"content": _parts(message.content)} if in_parts else {})

    @cached_property
    def _needs_parts(self) -> bool:
        return "(said)" not in self._try("(said)") and "(said)" in self._try(_parts("(said)"))

    @cached_property
    def _shown_marks(self) -> set[str]:
        return set(filter(self._shows, _PART_TYPES))

    def _shows(self, mark: str) -> bool:
        shown = self._try(_parts(mark + "(said)"))
        return "(said)" in shown and "'(said)'" not in shown and shown != self._try(_parts("(said)"))

    def _try(self, content: object) -> str:
        with suppress(Exception):
            messages = [{"role": "user", "content": content}]
            variables = _date_variables(FIXED_DATE) | dict(self.variables) | {STEPS_VARIABLE: Steps()}
            return _compile(self.source).render(variables, messages=messages)
        return ""


def _shows_all(text: str, instructions: Sequence[str]) -> bool:
    """Each is looked for after the one before it, so that the text is read once."""
    position = 0
    for instruction in dict.fromkeys(instructions):
        position = text.find(instruction, position)
        if position < 0:
            return False
    return True


def _date_variables(today: date) -> dict[str, Any]:
    """The time is always midnight, or no two prompts would share a prefix. Llama 3.1 asks for no clock."""
    return {"strftime_now": lambda form: today.strftime(form), "date_string": f"{today:%d %b %Y}"}


def _parts(content: str) -> list[dict[str, str]]:
    pieces = [piece for piece in MARKS.split(content) if piece] or [""]
    return [
        {"type": _PART_TYPES[each]} if each in _PART_TYPES else {"type": "text", "text": each}
        for each in pieces
    ]


def _forms(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The conversation in ever plainer forms.

    Some templates refuse, or silently skip, all but a strict alternation after at most one system message.
    """
    yield messages
    if any(message.calls for message in messages):  # which no plainer form could keep
        system = messages[:1] if messages[0].role == "system" else []
        rest = [replace(each, role="user") if each.role == "system" else each for each in messages]
        rest = rest[len(system) :]
        yield [*system, *rest]
        yield [*system, Message("user", ""), *rest]
        return
    if messages[0].role == "system":
        yield [messages[0], *take_turns(messages[1:])]
    opening = [Message("user", "")] if messages[0].role == "assistant" else []
    yield opening + take_turns(messages)


def _fields(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.thinking:
        fields["reasoning_content"] = message.thinking
    if message.calls:
        fields["tool_calls"] = Calls(
            {"id": f"call_{number}", "type": "function", "function": vars(call)}
            for number, call in enumerate(message.calls)
        )
    if message.role == "tool":
        fields["tool_call_id"] = f"call_{message.answers}"
    return fields


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A template's own variables need no check, which would be most of the time of those loops."""
        if type(obj) is Namespace and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@cache
def _compile(source: str) -> jinja2.Template:
    """Give a template the dialect that transformers does, less whatever varies from call to call."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # jinja's own escapes HTML

    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.globals["raise_exception"] = raise_exception
    environment.filters |= {"tojson": tojson, **FILTERS}
    del environment.globals["lipsum"], environment.filters["random"]
    template = environment.parse(source)
    rewrite_loops(template)
    return environment.from_string(template.set_environment(environment))  # type: ignore[arg-type]
