"""Anthropic's ways to declare a tool, as tools that each have a schema. Nothing here has been validated."""

from collections.abc import Iterator
from typing import Any


def _tool(description: str, required: str, **properties: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": required.split()}
    return {"description": description, "input_schema": schema}


def _text(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _one_of(values: str) -> dict[str, Any]:
    return {"type": "string", "enum": values.split()}


def _pair(description: str) -> dict[str, Any]:
    return {
        "type": "array",
        "items": {"type": "integer"},
        "minItems": 2,
        "maxItems": 2,
        "description": description,
    }


_EDITING = {
    "path": _text("Of the file or folder."),
    "view_range": _pair("For view: the first and last line."),
    "file_text": _text("For create: all of the file."),
    "old_str": _text("For str_replace: the exact text, which must occur once."),
    "new_str": _text("For str_replace: what takes its place."),
    "insert_line": {"type": "integer", "description": "For insert: the line after which the text goes."},
    "insert_text": _text("For insert: the text."),
}
# Claude has learnt these, so a client sends only a type such as bash_20250124. The client runs them.
_BUILT_IN = {
    "bash": _tool(
        "Runs a command in a shell that keeps its state between calls.",
        "",
        command=_text("The command."),
        restart={"type": "boolean", "description": "Starts a new shell instead."},
    ),
    "text_editor": _tool(
        "Views, creates and edits files.",
        "command path",
        command=_one_of("view create str_replace insert"),
        **_EDITING,
    ),
    "memory": _tool(
        "Keeps notes between conversations, in files under /memories.",
        "command",
        command=_one_of("view create str_replace insert delete rename"),
        old_path=_text("For rename."),
        new_path=_text("For rename."),
        **_EDITING,
    ),
    "computer": _tool(
        "Uses a computer's screen, mouse and keyboard.",
        "action",
        action=_one_of("screenshot mouse_move left_click right_click double_click type key"),
        coordinate=_pair("Of the mouse: x and y, in pixels."),
        text=_text("What to type, or the key to press, as in ctrl+s."),
    ),
}


def as_custom_tools(tools: Any) -> Any:
    """Any other type is one that Anthropic would host. Clients offer those by default, and work without."""
    if not isinstance(tools, list):
        return tools
    found = []
    for tool in tools:
        kind = str(tool.get("type") or "custom") if isinstance(tool, dict) else "custom"
        if kind == "custom" or "input_schema" in tool:
            found.append(tool)
        elif built_in := _BUILT_IN.get(kind.rpartition("_")[0]):
            found.append(tool | built_in)
    return found


def with_tool_changes(body: dict[str, Any]) -> dict[str, Any]:
    """With the tools that hold once its messages have added and removed theirs."""
    tools = body.get("tools") or []
    added: dict[str, Any] = {}
    removed: set[str] = set()
    for change in _blocks(body.get("messages")):
        match change:
            case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as definition}}:
                added[name] = definition
                removed.discard(name)
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                removed.discard(name)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                removed.add(name)
    if not ((added or removed) and isinstance(tools, list)):
        return body
    kept = [tool for tool in tools if _name_of(tool) not in added]
    return body | {"tools": [tool for tool in (*kept, *added.values()) if _name_of(tool) not in removed]}


def _name_of(tool: Any) -> str:
    return str(tool.get("name")) if isinstance(tool, dict) else ""


def _blocks(messages: Any) -> Iterator[Any]:
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"content": list(blocks)}:
                for block in blocks:
                    match block:
                        case {"type": "compaction", "tool_changes": list(changes)}:
                            yield from changes
                        case _:
                            yield block
