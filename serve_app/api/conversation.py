"""A chat's messages, tools and schema, as the prompt that the model reads."""

import json
from itertools import groupby

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.text import Message
from serve_app.api import tools
from serve_app.api.grammars import is_structured
from serve_app.api.prompts import check_length
from serve_app.api.schemas import ChatBody, ChatMessage


def chat_prompt(card: ModelCard, body: ChatBody) -> tuple[int, ...]:
    messages = []
    for are_results, run in groupby(body.messages, lambda message: message.role == "tool"):
        if are_results:
            messages.append(Message("user", "\n".join(tools.write_result(result.content) for result in run)))
        else:
            messages += map(_plain, run)
    reply_so_far = messages.pop().content if _continues(body) else ""

    # First, so that requests with the same tools or schema share a cached prefix.
    if instructions := _instructions(body):
        own = [messages.pop(0).content] if messages and messages[0].role == "system" else []
        messages.insert(0, Message("system", "\n\n".join(own + instructions)))
    check_length(card, len(reply_so_far) + sum(len(message.content) + 1 for message in messages), "messages")
    return card.tokenizer.encode_chat(messages, reply_so_far)


def negative_chat_prompt(card: ModelCard, body: ChatBody) -> tuple[int, ...] | None:
    """For guidance. By default it is the same chat without its system messages."""
    if body.guidance_scale == 1:
        return None
    messages = body.negative_messages or [m for m in body.messages if m.role not in ("system", "developer")]
    if not messages:
        raise RequestError("with only system messages, guidance needs negative_messages", "negative_messages")
    return chat_prompt(card, body.model_copy(update={"messages": messages}))


def _plain(message: ChatMessage) -> Message:
    if message.role != "assistant":
        return Message("user" if message.role == "user" else "system", message.content)
    calls = "\n".join(tools.write_call(call.function) for call in message.tool_calls)
    return Message("assistant", message.content + calls)


def _continues(body: ChatBody) -> bool:
    param = "continue_final_message"
    if not body.continue_final_message:
        if not body.add_generation_prompt:
            raise RequestError(
                f"add_generation_prompt can be false only with {param}", "add_generation_prompt"
            )
    elif body.messages[-1].role != "assistant":
        raise RequestError(f"{param} needs the last message to be the assistant's", param)
    elif is_structured(body) or tools.offered(body):
        raise RequestError(f"{param} cannot be combined with structured output or tools", param)
    return body.continue_final_message


def _instructions(body: ChatBody) -> list[str]:
    found = [tools.instructions(functions)] if (functions := tools.offered(body)) else []
    form = body.response_format
    if body.show_schema and form.type == "json_schema" and form.json_schema:
        schema = json.dumps(form.json_schema.definition, ensure_ascii=False)
        found.append(
            f"{form.json_schema.description}\nAnswer with JSON that follows this schema:\n{schema}".lstrip()
        )
    return found
