"""Workspace off: which tokens to remove at each position and layer, and the edits that remove them."""

from collections.abc import Collection, Sequence

import numpy as np

from gemma_engine.lens.editor import Editor
from gemma_engine.lens.tap import Tap
from gemma_engine.types import Column, Edit, Hooks, Watch, WorkspaceOff

_NO_TOKEN = -1


class AblatingTap(Tap):
    """It keeps only the tokens, which take little memory, and works out their directions as needed."""

    def __init__(
        self, watch: Watch | None, edits: Sequence[Edit], unsent_from: int, off: WorkspaceOff, editor: Editor
    ) -> None:
        super().__init__(watch, edits, unsent_from)
        # [layers, strongest] for each position. As lists, those of a long prompt would take a gigabyte.
        self._removed: list[np.ndarray] = []
        self._off = off
        self._editor = editor
        editor.prepare_for_removals(off.jacobian)

    @property
    def frontier(self) -> int:
        return len(self._removed)

    def choose(self, clean: Column, spared: Collection[int]) -> None:
        """For the next position, from what the lens has read there in a stream with no edits."""
        removed = np.full((len(clean.cells), self._off.strongest), _NO_TOKEN, np.int32)
        for row, cell in zip(removed, clean.cells, strict=True):
            tokens = [token for token, _ in cell.top if token not in spared]
            row[: len(tokens)] = tokens
        self._removed.append(removed)

    def removed_at(self, position: int) -> list[list[int]]:
        """The tokens of each layer."""
        return [[token for token in row if token != _NO_TOKEN] for row in self._removed[position].tolist()]

    def hooks(self, start: int, end: int) -> Hooks:
        removed = {position: self.removed_at(position) for position in range(start, end)}
        removals = []
        for index, layer in enumerate(self._off.layers):
            tokens = {position: by_layer[index] for position, by_layer in removed.items()}
            removals += self._editor.removals(tokens, layer, self._off.jacobian)
        return super().hooks(start, end)._replace(edits=(*removals, *self.edits))
