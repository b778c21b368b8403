"""Turns Responses' forty types of item into the few that a model knows. Nothing here has been validated."""

from collections.abc import Iterator
from typing import Any

from gemma_engine.errors import RequestError
from serve_app.api.core.conversation.hosted import NOT_SHOWN, readable_json

Item = dict[str, Any]

COMPACTED = "(An earlier part of this conversation was left out here, because it cannot be read.)"

_PLAIN = (
    "message",
    "reasoning",
    "function_call",
    "custom_tool_call",
    "function_call_output",
    "custom_tool_call_output",
)
_UPDATES = ("additional_tools", "configuration_update")
# Calls that hold their own result, and the keys that it may have.
_WHOLE_CALLS = (
    "web_search_call",
    "file_search_call",
    "mcp_call",
    "code_interpreter_call",
    "image_generation_call",
)
_RESULT_KEYS = ("results", "result", "outputs", "output", "error")


def plain_items(items: list[Any]) -> list[Any]:
    match items:
        case [*_, {"type": "compaction_trigger"}]:
            message = (
                'this server compacts nothing: summarise the history yourself, or send "truncation": "auto"'
            )
            raise RequestError(message, "input", "unsupported_parameter")
    return [plain for item in items for plain in (_plain(item) if isinstance(item, dict) else [item])]


def with_updates(body: dict[str, Any]) -> dict[str, Any]:
    """With the tools and settings that hold once its items have changed them."""
    items = body.get("input")
    declared = body.get("tools") or []
    if not (isinstance(items, list) and isinstance(declared, list)):
        return body
    settings: dict[str, Any] = {}
    tools = _Tools(declared)
    for item in items:
        match item:
            case {"type": "additional_tools" | "tool_search_output", "tools": list(added)}:
                tools.add(added)
            case {"type": "configuration_update"}:
                settings |= {key: item[key] for key in ("reasoning", "text") if item.get(key)}
                tools.update(item.get("tools"))
    return body | settings | ({"tools": tools.listed} if tools.is_changed else {})


class _Tools:
    def __init__(self, declared: list[Any]) -> None:
        self.is_changed = False
        self._known = {_name_of(tool): tool for tool in declared}
        self._active = set(self._known)
        self._members: dict[str, dict[str, Any]] = {}  # of namespaces that have been added to

    @property
    def listed(self) -> list[Any]:
        grown = {
            name: self._known[name] | {"tools": list(each.values())} for name, each in self._members.items()
        }
        return [tool for name, tool in (self._known | grown).items() if name in self._active]

    def add(self, tools: list[Any]) -> None:
        """An entry is a definition, or a reference to an earlier one."""
        self.is_changed = True
        for tool in tools:
            name = _name_of(tool)
            self._active.add(name)
            match self._known.get(name), tool:
                case {"type": "namespace", "tools": list(known)}, {"tools": list(found)}:
                    if name not in self._members:
                        self._members[name] = {_name_of(each): each for each in known}
                    self._members[name] |= {_name_of(each): each for each in found}
                    self._known[name] = tool
                case _, {"type": str(kind)} if not kind.endswith("reference"):
                    self._members.pop(name, None)
                    self._known[name] = tool

    def update(self, change: Any) -> None:
        match change:
            case {"replace": list(tools)}:
                self._active = set()
                self.add(tools)
        match change:
            case {"remove": list(tools)}:
                self.is_changed = True
                self._active -= set(map(_name_of, tools))
        match change:
            case {"add": list(tools)}:
                self.add(tools)


def _name_of(tool: Any) -> str:
    return str(tool.get("name") or tool.get("type")) if isinstance(tool, dict) else ""


def _plain(item: Item) -> Iterator[Item]:
    kind = str(item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message"))
    # A search that a server ran has no call_id, and its output has an id of its own.
    own_id = None if kind in ("tool_search_call", "tool_search_output") else item.get("id")
    call_id = str(item.get("call_id") or own_id or "")
    if kind in _PLAIN:
        yield item | {"type": kind}
    elif kind == "item_reference":
        message = (
            "an item_reference needs stored state, and this server keeps none: send the whole history. "
            "In Vercel's AI SDK, set providerOptions.openai.store to false"
        )
        raise RequestError(message, "input", "unsupported_parameter")
    elif kind.endswith("_call") or kind == "program":
        yield _call(kind, item, call_id)
        if kind in _WHOLE_CALLS:
            yield _output(_own_result(kind, item), call_id)
    elif kind.endswith("_output"):
        yield _output(_result(item), call_id)
    elif kind == "compaction":
        yield {"type": "message", "role": "system", "content": COMPACTED}
    elif kind not in (*_UPDATES, "compaction_trigger"):
        yield {"type": "message", "role": "system", "content": readable_json(item)}


def _call(kind: str, item: Item, call_id: str) -> Item:
    fields = {key: value for key, value in item.items() if key not in ("type", *_RESULT_KEYS)}
    arguments = item.get("arguments") or fields
    return {
        "type": "function_call",
        "call_id": call_id,
        "name": str(item.get("name") or kind.removesuffix("_call")),
        "arguments": arguments if isinstance(arguments, str) else readable_json(arguments),
    }


def _output(output: Any, call_id: str) -> Item:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def _own_result(kind: str, item: Item) -> Any:
    result = next(filter(None, map(item.get, _RESULT_KEYS)), NOT_SHOWN)
    if kind == "image_generation_call" and item.get("result"):
        return [{"type": "input_image", "image_url": f"data:;base64,{result}"}]
    return result if isinstance(result, str) else readable_json(result)


def _result(item: Item) -> Any:
    match item:
        case {"output": {"type": "computer_screenshot"} as screenshot}:
            return [screenshot]
        case {"output": str(text)} | {"result": str(text)}:
            return text
        case {"tools": list(tools)}:  # which join those that are declared
            return readable_json({"found": list(map(_name_of, tools))})
    return readable_json(item.get("output"))
