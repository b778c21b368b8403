"""The `lens` and `interventions` of a chat or completion, and GET /v1/lens, which says what they may be."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request

from gemma_engine import spec
from gemma_engine.card import LensCard, ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.readouts.lens.layers import layers_to_edit, layers_to_watch
from gemma_engine.readouts.lens.words import single_token_forms
from gemma_engine.spec import Column, Watch
from gemma_engine.text import Tokenizer
from serve_app.api.logprobs import spell
from serve_app.api.models import find_pool
from serve_app.api.schemas import Intervention, Lens, LensType

routes = APIRouter()

MAX_CELLS = 32_768  # in one HTTP request: each takes up to 5 kB until it is sent
DEFAULT_ALPHA = {"steer": 0.015, "ablate": 1.0, "swap": 1.0}


@routes.get("/v1/lens")
async def describe(request: Request, model: str | None = None) -> dict[str, Any]:
    pool = find_pool(request, model)
    if not (lens := pool.card.lens):
        return {"model": pool.name, "enabled": False}
    jacobian = {"model": lens.jacobian_model, "layers": lens.jacobian_layers, "texts": lens.jacobian_texts}
    return {
        "model": pool.name,
        "enabled": True,
        "layers": lens.layers,
        "band": lens.band,
        "jacobian": jacobian if lens.jacobian_layers else None,
        "max_cells": MAX_CELLS,
    }


def watch_for(card: ModelCard, asked: Lens, prompt_tokens: int) -> Watch:
    lens = card.require_lens("lens")
    jacobian = _is_jacobian(lens, asked.type)
    layers = tuple(asked.layers or layers_to_watch(lens, jacobian))
    lens.check_layers(layers, jacobian, "lens.layers" if asked.layers else "lens.type")
    return Watch(
        layers,
        0 if asked.prompt_positions == "all" else max(0, prompt_tokens - asked.prompt_positions),
        jacobian,
        asked.top_k,
        tuple(single_token_forms(card.tokenizer, word, "lens.pinned") for word in asked.pinned),
        asked.words_only,
    )


def interventions_for(card: ModelCard, asked: Sequence[Intervention]) -> tuple[spec.Intervention, ...]:
    return tuple(_intervention(card, each, f"interventions[{index}]") for index, each in enumerate(asked))


def longest_reply(watch: Watch, prompt_tokens: int, choices: int) -> int:
    return MAX_CELLS // (choices * len(watch.layers)) - (prompt_tokens - 1 - watch.first_position)


def check_cells(requests: Sequence[spec.Request]) -> None:
    cells = sum(
        len(each.watch.layers) * (len(each.prompt) - each.watch.first_position + max(0, each.max_tokens - 1))
        for each in requests
        if each.watch
    )
    if cells > MAX_CELLS:
        raise RequestError(
            f"this lens may give {cells:,} cells (layers times positions times choices), and the limit is "
            f"{MAX_CELLS:,}: ask for fewer layers, prompt_positions or max_tokens",
            "lens",
            "too_many_cells",
        )


def render_column(
    column: Column, layers: Sequence[int], pinned: Sequence[str], tokenizer: Tokenizer
) -> dict[str, Any]:
    cells = [
        {
            "layer": layer,
            "top": [{"id": id, "token": spell(tokenizer, id), "probability": p} for id, p in cell.top],
            "pinned": dict(zip(pinned, cell.ranks, strict=True)),
        }
        for layer, cell in zip(layers, column.cells, strict=True)
    ]
    return {"position": column.position, "token": spell(tokenizer, column.token), "layers": cells}


def _intervention(card: ModelCard, asked: Intervention, param: str) -> spec.Intervention:
    lens = card.require_lens("interventions")
    jacobian = _is_jacobian(lens, asked.lens)
    layers = tuple(asked.layers or layers_to_edit(lens, jacobian))
    lens.check_layers(layers, jacobian, f"{param}.layers")
    words = {"source": asked.source, "target": asked.target}
    tokens = tuple(
        single_token_forms(card.tokenizer, word, f"{param}.{name}")[0] for name, word in words.items() if word
    )
    alpha = DEFAULT_ALPHA[asked.kind] if asked.alpha is None else asked.alpha
    return spec.Intervention(asked.kind, tokens, layers, alpha, jacobian)


def _is_jacobian(lens: LensCard, asked: LensType | None) -> bool:
    return bool(lens.jacobian_layers) if asked is None else asked == "jacobian"
