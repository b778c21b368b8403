"""Chat formats: a conversation becomes one text that ends where the assistant starts to speak."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cache
from itertools import groupby
from typing import Any, Literal, NoReturn, Protocol

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemma_engine.errors import RequestError

# A template that read the clock would make equal requests differ. Llama 3's falls back on this date.
TODAY = datetime(2024, 7, 26)


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


class ChatFormat(Protocol):
    """Its `repr` must tell it from any other, because that enters the tokenizer's digest."""

    def render(self, messages: Sequence[Message]) -> str: ...


@dataclass(frozen=True)
class JinjaFormat:
    """A model's own template. It comes from a downloaded file, so it runs in a sandbox."""

    source: str
    variables: Mapping[str, str]  # bos_token and the like

    def render(self, messages: Sequence[Message]) -> str:
        # Some templates refuse, or silently skip, what is not a strict alternation after at most one
        # system message. They get the conversation again in ever plainer forms.
        forms = [messages, take_turns(messages)]
        if messages[0].role == "system":
            forms.insert(1, [messages[0], *take_turns(messages[1:])])
        instructions = [message.content.strip() for message in messages if message.role == "system"]
        for form in forms:
            try:
                text = _compile(self.source).render(
                    messages=[asdict(message) for message in form],
                    add_generation_prompt=True,
                    tools=None,
                    documents=None,
                    **self.variables,
                )
            except Exception as error:  # a template is a program, and can fail in any way
                problem = str(error).encode(errors="ignore").decode()
                continue
            if form is forms[-1] or all(instruction in text for instruction in instructions):
                return text
        raise RequestError(f"the model's chat template cannot render these messages: {problem}", "messages")


def take_turns(messages: Sequence[Message]) -> list[Message]:
    """Make system messages the user's, and join neighbours of one role. Trims as most templates do."""
    return [
        Message(
            "assistant" if is_assistant else "user",
            "\n\n".join(each.content if each.role == "system" else each.content.strip() for each in run),
        )
        for is_assistant, run in groupby(messages, lambda message: message.role == "assistant")
    ]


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

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.globals.update(
        raise_exception=raise_exception, strftime_now=lambda form: TODAY.strftime(form)
    )
    environment.filters["tojson"] = tojson
    del environment.globals["lipsum"], environment.filters["random"]
    return environment.from_string(source)
