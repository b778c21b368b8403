"""Ten varied schemas, as programs really send them."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field


class Person(BaseModel):
    name: str = Field(description="as it is written in the text", max_length=20)
    age: int = Field(ge=0, le=120)
    nickname: str | None = Field(default=None, max_length=8)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    since: date


class Tree(BaseModel):
    label: Literal["a", "b"]
    children: list["Tree"] = Field(max_length=2)


def record(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS: list[dict[str, Any]] = [
    Person.model_json_schema(),
    Owner.model_json_schema(),
    Tree.model_json_schema(),
    record(sentiment={"enum": ["good", "bad", None]}, sure={"type": "boolean"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}, version={"const": None}),
    record(price={"type": "number", "minimum": 0, "maximum": 100}, at={"type": "string", "format": "time"}),
    record(summary={"type": "string"}),
    {
        "type": "array",
        "items": {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 50},
        "maxItems": 4,
    },
    {"type": "array", "prefixItems": [{"enum": ["\u6771\u4eac", 'a "b"']}, {"type": "null"}], "items": False},
    {
        "anyOf": [
            {"type": "integer", "minimum": -9, "maximum": -1},
            record(id={"type": "string", "format": "uuid"}),
        ]
    },
]
