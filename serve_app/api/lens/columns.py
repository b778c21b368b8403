"""The `lens` of a choice."""

from collections.abc import Sequence
from typing import Any

from gemma_engine.text import Tokenizer
from gemma_engine.types import Column
from serve_app.api.logprobs import spell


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
