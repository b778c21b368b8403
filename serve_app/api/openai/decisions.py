"""POST /v1/decisions, as the `openai` client speaks it."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from gemma_engine.errors import RequestError
from serve_app.api.core.admission import admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.decisions import (
    MAX_QUESTIONS,
    Answer,
    DecisionBody,
    Outcome,
    Question,
    as_text,
    decide,
    described,
)
from serve_app.api.core.schema import Schema

routes = APIRouter()

# For each type of part or item that is text, the fields that hold it.
_TEXT_FIELDS = {
    "input_text": ["text"],
    "output_text": ["text"],
    "refusal": ["refusal"],
    "message": ["role", "content"],
    "function_call": ["name", "arguments"],
    "custom_tool_call": ["name", "input"],
    "function_call_output": ["output"],
    "custom_tool_call_output": ["output"],
}


def _flatten(content: Any) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("must be a string, or a list of messages or parts")
    return "\n".join(map(_flatten_part, content))


def _flatten_part(part: dict[str, Any]) -> str:
    kind = str(part.get("type") or "message")
    if kind == "input_json":
        return as_text(part.get("data"))
    if kind not in _TEXT_FIELDS:
        raise ValueError("only text and JSON are supported, not images, audio or files")
    return ": ".join(_flatten(part.get(field)) for field in _TEXT_FIELDS[kind])


Text = Annotated[str, BeforeValidator(_flatten, str | list[dict[str, Any]])]


class Option(Schema):
    value: str | bool
    description: str = ""


class Level(Schema):
    label: str
    description: str = ""


class OpenAIQuestion(Schema):
    type: Literal["predicate", "choice", "score"]
    instructions: Text
    name: str | None = None
    choices: list[Option] = Field([], fail_fast=True)
    levels: list[Level] = Field([], fail_fast=True)


class DecisionsBody(DecisionBody):
    input: Text
    questions: list[OpenAIQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    prompt_cache_key: str = Field("", max_length=1024)


@routes.post("/v1/decisions", openapi_extra=documented(DecisionsBody))
async def decisions(request: Request) -> Response:
    body = await read_body(request, DecisionsBody)
    body.cache_salt = body.cache_salt or body.prompt_cache_key

    def render(outcome: Outcome) -> dict[str, Any]:
        tokens = outcome.computed_tokens + outcome.cached_tokens
        return {
            "answers": list(map(_answer, body.questions, outcome.answers)),
            "usage": {
                "input_tokens": tokens,
                "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": 0,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": tokens,
            },
        }

    questions = await admission_of(request).run(
        lambda: [_question(f"questions[{index}]", asked) for index, asked in enumerate(body.questions)]
    )
    return await decide(request, body, body.input, questions, render)


def _question(param: str, asked: OpenAIQuestion) -> Question:
    if asked.type == "predicate":
        return Question.predicate(param, asked.instructions)
    if asked.type == "score":
        options: list[tuple[str | bool, str]] = [(level.label, level.description) for level in asked.levels]
    else:
        options = [(choice.value, choice.description) for choice in asked.choices]
    values = {value for value, _ in options}
    if len(values) < len(options):
        raise RequestError(f"{param} has the same option twice", param)
    # The string "true" is quoted where it could be taken for the boolean.
    clashing = {as_text(value) for value in values if isinstance(value, bool)}
    names = [f'"{value}"' if value in clashing else as_text(value) for value, _ in options]
    return Question(
        param,
        asked.instructions,
        [described(name, text) for name, (_, text) in zip(names, options, strict=True)],
    )


def _answer(asked: OpenAIQuestion, answer: Answer) -> dict[str, Any]:
    common = {"type": asked.type, "name": asked.name, **answer.extensions}
    if asked.type == "predicate":
        return common | {"probability": answer.probabilities[0]} | answer.as_choice()
    if asked.type == "choice":
        entries: list[dict[str, Any]] = [{"value": choice.value} for choice in asked.choices]
        common |= {"choice": asked.choices[answer.best].value} | answer.as_choice()
    else:
        entries = [{"value": value, "label": level.label} for value, level in enumerate(asked.levels)]
        common |= answer.as_score()
    return common | {
        "probabilities": [e | {"probability": p} for e, p in zip(entries, answer.probabilities, strict=True)]
    }
