"""Thinking and calls as all generations of Qwen write them."""

from gemma_engine.text.markup import CallSyntax, Markup, ThoughtSyntax

QWEN_MARKUP = Markup(
    ThoughtSyntax("<think>", "\n", "</think>", gap="\n\n"),
    CallSyntax("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n", "</tool_call>", separator="\n"),
    other_markers=("<tool_response>", "</tool_response>"),
)
