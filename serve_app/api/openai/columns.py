"""The `lens` of a choice."""

from typing import Any

from gemma_engine.text import Tokenizer
from serve_app.api.core.events import LensColumn
from serve_app.api.core.logprobs import spell


def render_column(event: LensColumn, tokenizer: Tokenizer) -> dict[str, Any]:
    column = event.column
    cells = [
        {
            "layer": layer,
            "top": [{"id": id, "token": spell(tokenizer, id), "probability": p} for id, p in cell.top],
            "pinned": dict(zip(event.pinned, cell.ranks, strict=True)),
        }
        for layer, cell in zip(event.layers, column.cells, strict=True)
    ]
    return {"position": column.position, "token": spell(tokenizer, column.token), "layers": cells}
