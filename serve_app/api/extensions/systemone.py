"""POST /v1/systemone, as the `typesafe-sdk` client speaks it."""

from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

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

Content = str | dict[str, Any] | list[Any]


class SystemOneQuestion(Schema):
    type: Literal["noul", "choice", "score"]
    instructions: Content = ""
    criteria: dict[str, Content | None] | list[Content] = Field({})


class SystemOneBody(DecisionBody):
    state: Content
    questions: dict[str, SystemOneQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS)

    unsupported: ClassVar = {"assets": ({},)}


@routes.post("/v1/systemone", openapi_extra=documented(SystemOneBody))
async def system_one(request: Request) -> Response:
    body = await read_body(request, SystemOneBody)

    def render(outcome: Outcome) -> dict[str, Any]:
        answers = map(_answer, body.questions.values(), outcome.answers)
        usage = {"input_tokens": outcome.computed_tokens + outcome.cached_tokens, "output_tokens": 0}
        return {"answers": dict(zip(body.questions, answers, strict=True)), "usage": usage}

    def read() -> tuple[str, list[Question]]:
        questions = [_question(f"questions.{name[:100]}", asked) for name, asked in body.questions.items()]
        return as_text(body.state), questions

    state, questions = await admission_of(request).run(read)
    return await decide(request, body, state, questions, render)


def _question(param: str, asked: SystemOneQuestion) -> Question:
    match asked.type, asked.criteria:
        case "noul", dict(criteria):
            yes, no = (as_text(criteria.get(key) or "") for key in ("true", "false"))
            return Question.predicate(param, as_text(asked.instructions), yes, no)
        case "choice", dict(criteria):
            options = [described(name, description) for name, description in criteria.items()]
        case "score", list(levels):
            options = list(map(as_text, levels))
        case _:
            raise RequestError(f"{param}: criteria is a list for a score, and otherwise an object", param)
    if len(set(options)) < len(options):
        raise RequestError(f"{param} has the same option twice", param)
    return Question(param, as_text(asked.instructions), options)


def _answer(asked: SystemOneQuestion, answer: Answer) -> dict[str, Any]:
    common = {"type": asked.type, **answer.extensions}
    if asked.type == "noul":
        return common | {"noul": answer.probabilities[0]} | answer.as_choice()
    if asked.type == "score":
        by_level = {
            "legend": dict(enumerate(asked.criteria)),
            "probabilities": dict(enumerate(answer.probabilities)),
        }
        return common | by_level | answer.as_score()
    by_name = dict(zip(asked.criteria, answer.probabilities, strict=True))
    return common | {"choice": list(by_name)[answer.best], "probabilities": by_name} | answer.as_choice()
