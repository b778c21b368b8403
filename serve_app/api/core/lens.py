"""From the `lens` and `interventions` of a body to those of the engine's requests."""

from collections.abc import Sequence
from typing import get_args

from gemma_engine import types
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.lens.band import layers_to_edit, layers_to_watch
from gemma_engine.lens.card import LensCard
from gemma_engine.lens.words import single_token_forms
from gemma_engine.types import Watch
from serve_app.api.core.lens_fields import Intervention, Lens, LensType, WorkspaceLevel

MAX_CELLS = 32_768  # in one HTTP request: each takes up to 5 kB until it is sent
DEFAULT_ALPHA = {"steer": 0.015, "ablate": 1.0, "swap": 1.0}


def watches_for(card: ModelCard, asked: Lens, prompts: Sequence[Sequence[int]]) -> list[Watch]:
    lens = card.require_lens("lens")
    jacobian = _is_jacobian(lens, asked.type)
    layers = tuple(asked.layers or layers_to_watch(lens, jacobian))
    lens.check_layers(layers, jacobian, "lens.layers" if asked.layers else "lens.type")
    pinned = tuple(single_token_forms(card.tokenizer, word, "lens.pinned") for word in asked.pinned)
    count = asked.prompt_positions
    firsts = (0 if count == "all" else max(0, len(prompt) - count) for prompt in prompts)
    return [Watch(layers, first, jacobian, asked.top_k, pinned, asked.words_only) for first in firsts]


def interventions_for(card: ModelCard, asked: Sequence[Intervention]) -> tuple[types.Intervention, ...]:
    return tuple(_intervention(card, each, f"interventions[{index}]") for index, each in enumerate(asked))


def workspace_off_for(card: ModelCard, level: WorkspaceLevel, asked: Lens | None) -> types.WorkspaceOff:
    """The first third of the band, two thirds, or all of it."""
    lens = card.require_lens("workspace_off")
    jacobian = _is_jacobian(lens, asked.type if asked else None)
    layers = layers_to_edit(lens, jacobian)
    thirds = 1 + get_args(WorkspaceLevel).index(level)
    return types.WorkspaceOff(layers[: -(-len(layers) * thirds // 3)], jacobian)


def longest_reply(watches: Sequence[Watch], prompts: Sequence[Sequence[int]], n: int) -> int:
    """The most tokens that every choice can have within the limit."""
    columns = MAX_CELLS // (n * len(watches[0].layers))
    before = sum(
        len(prompt) - 1 - watch.first_position for watch, prompt in zip(watches, prompts, strict=True)
    )
    return (columns - before) // len(prompts)


def check_cells(requests: Sequence[types.Request]) -> None:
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


def _intervention(card: ModelCard, asked: Intervention, param: str) -> types.Intervention:
    lens = card.require_lens("interventions")
    jacobian = _is_jacobian(lens, asked.lens)
    layers = tuple(asked.layers or layers_to_edit(lens, jacobian))
    lens.check_layers(layers, jacobian, f"{param}.layers")
    words = {"source": asked.source, "target": asked.target}
    tokens = tuple(
        single_token_forms(card.tokenizer, word, f"{param}.{name}")[0] for name, word in words.items() if word
    )
    alpha = DEFAULT_ALPHA[asked.kind] if asked.alpha is None else asked.alpha
    return types.Intervention(asked.kind, tokens, layers, alpha, jacobian)


def _is_jacobian(lens: LensCard, asked: LensType | None) -> bool:
    return bool(lens.jacobian_layers) if asked is None else asked == "jacobian"
