"""What all bodies share. Unknown fields are ignored; known ones that cannot be honoured are refused."""

import json
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from gemma_engine.errors import RequestError

MAX_LOGPROBS = 20

JsonSchema = dict[str, Any]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True)

    # Fields that would change the answer, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _read_fields(cls, data: Any) -> Any:
        """A null field is an absent one. Inside a JSON schema, which is not a `Schema`, null is a value."""
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        for name, neutral in cls.unsupported.items():
            if name in data and data[name] not in neutral:
                remedy = f"leave it out, or send {json.dumps(neutral[0])}" if neutral else "leave it out"
                raise RequestError(f"{name} is not supported: {remedy}", name, "unsupported_parameter")
        return data


class ModelBody(Schema):
    model: str | None = None
