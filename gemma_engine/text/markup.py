"""How a family marks, within a reply, its thinking and its calls to tools."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple


class Tags(NamedTuple):
    open: str
    after_key: str
    close: str


PARAMETER = Tags("<parameter=", ">\n", "\n</parameter>\n")


@dataclass(frozen=True)
class ThoughtSyntax:
    """A thought is `open`, `label`, its text, a newline, `close` and `gap`. The two ends are tokens."""

    open: str
    label: str
    close: str
    gap: str = ""


@dataclass(frozen=True)
class CallSyntax:
    """A call is `open`, `before_name`, the name, `after_name`, arguments, `after_arguments` and `close`."""

    open: str
    before_name: str
    after_name: str
    after_arguments: str
    close: str
    separator: str  # before a call that follows text or another call
    # With a quote, arguments are not JSON: keys are bare and sorted, and strings go unescaped between quotes.
    quote: str | None = None
    has_tags: bool = False  # nor with these: each is between `PARAMETER`'s tags, and a string has no quotes
    after_text: str | None = None  # where that is not the separator

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.open, self.close, self.quote) if self.quote else (self.open, self.close)

    def write(self, name: str, arguments: str) -> str:
        header = self.open + self.before_name + name + self.after_name
        return header + arguments + self.after_arguments + self.close

    def write_value(self, value: Any, quotes_keys: bool = False) -> str:
        if self.has_tags:
            texts = {
                key: json.dumps(each, ensure_ascii=False) if isinstance(each, dict | list) else each
                for key, each in value.items()
            }
            return "".join(
                f"{PARAMETER.open}{key}{PARAMETER.after_key}{text}{PARAMETER.close}"
                for key, text in texts.items()
            )
        if not (quote := self.quote):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict):
            mark = quote if quotes_keys else ""
            members = (
                f"{mark}{key}{mark}:{self.write_value(value[key], quotes_keys)}"
                for key in sorted(value, key=str.lower)
            )
            return "{" + ",".join(members) + "}"
        if isinstance(value, list):
            return "[" + ",".join(self.write_value(item, quotes_keys) for item in value) + "]"
        return f"{quote}{value}{quote}" if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Markup:
    """What a family's tuned models know. A checkpoint may lack the tokens, or a template that uses them."""

    thoughts: ThoughtSyntax | None = None
    calls: CallSyntax | None = None
    other_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        """Tokens that only a template or the model may write."""
        thoughts = (self.thoughts.open, self.thoughts.close) if self.thoughts else ()
        return *thoughts, *(self.calls.markers if self.calls else ()), *self.other_markers
