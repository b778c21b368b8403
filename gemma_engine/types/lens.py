"""What a request may ask of the lens, and what it gets back."""

from dataclasses import dataclass
from typing import Literal

MAX_INTERVENTIONS = 4  # in one request; a step's table of edits is sized by it
WORKSPACE_TOKENS = 10  # likewise, at one position and layer


@dataclass(frozen=True)
class Watch:
    """Asks for a `Column` at each position from `first_position` on, up to the last that is an input."""

    layers: tuple[int, ...]
    first_position: int
    jacobian: bool = False  # else the logit lens
    top_k: int = 5
    pinned: tuple[tuple[int, ...], ...] = ()  # each word's single-token forms
    words_only: bool = False  # filters `Cell.top`; probabilities and ranks are over the whole vocabulary


@dataclass(frozen=True)
class Cell:
    """What one layer was about to say."""

    top: tuple[tuple[int, float], ...]  # (token, probability), best first
    ranks: tuple[int, ...]  # for each pinned word, how many tokens beat its best form


@dataclass(frozen=True)
class Column:
    position: int
    token: int  # the input there
    cells: tuple[Cell, ...]  # one for each of `Watch.layers`


@dataclass(frozen=True)
class Intervention:
    """A change to these layers' outputs, along the directions of tokens."""

    kind: Literal["steer", "ablate", "swap"]
    tokens: tuple[int, ...]  # one; for a swap, the source and then the target
    layers: tuple[int, ...]
    alpha: float
    jacobian: bool = False  # whether the directions are the Jacobian lens's, or the logit lens's


@dataclass(frozen=True)
class WorkspaceOff:
    """At each position and each of these layers, removes the span of the lens's strongest tokens."""

    layers: tuple[int, ...]
    jacobian: bool = False
    strongest: int = WORKSPACE_TOKENS
    spared: int = 10  # of the likeliest next tokens there, which are left in
