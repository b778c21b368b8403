"""The `lens`, `interventions` and `workspace_off` of a body, which are our own."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from serve_app.api.core.schema import MAX_LOGPROBS, Schema

MAX_PINNED = 16

Word = Annotated[str, Field(min_length=1, max_length=256)]
Layers = Annotated[list[int], Field(min_length=1, max_length=1024, fail_fast=True)]
WorkspaceLevel = Literal["light", "medium", "heavy"]
LensType = Literal["logit", "jacobian"]


def _as_count(positions: Any) -> Any:
    if positions == "all" or (type(positions) is int and positions > 0):
        return positions
    if positions == "last":
        return 1
    raise ValueError('must be "last", "all", or how many of the last positions to read')


class Lens(Schema):
    type: LensType | None = None  # default: the Jacobian lens, if one is loaded
    layers: Layers | None = None
    top_k: int = Field(5, ge=0, le=MAX_LOGPROBS)
    pinned: list[Word] = Field([], max_length=MAX_PINNED, fail_fast=True)
    words_only: bool = False
    prompt_positions: Annotated[
        int | Literal["all"], BeforeValidator(_as_count, int | Literal["last", "all"])
    ] = 1


class Intervention(Schema):
    kind: Literal["steer", "ablate", "swap"]
    source: Word | None = None
    target: Word | None = None
    alpha: float | None = Field(None, ge=-100, le=100)
    layers: Layers | None = None
    lens: LensType | None = None
