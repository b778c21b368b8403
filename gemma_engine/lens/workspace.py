"""Workspace off: which tokens to remove at each position and layer, and the edits that remove them."""

from collections.abc import Collection, Sequence

from gemma_engine.lens.editor import Editor
from gemma_engine.lens.tap import Tap
from gemma_engine.types import Column, Edit, Hooks, Watch, WorkspaceOff


class AblatingTap(Tap):
    """It keeps only the tokens, which take little memory, and works out their directions as needed."""

    def __init__(
        self, watch: Watch | None, edits: Sequence[Edit], unsent_from: int, off: WorkspaceOff, editor: Editor
    ) -> None:
        super().__init__(watch, edits, unsent_from)
        self.removed: list[list[list[int]]] = []  # by position and layer
        self._off = off
        self._editor = editor
        editor.prepare_for_removals(off.jacobian)

    @property
    def frontier(self) -> int:
        return len(self.removed)

    def choose(self, clean: Column, spared: Collection[int]) -> None:
        """For the next position, from what the lens has read there in a stream with no edits."""
        self.removed.append([[token for token, _ in cell.top if token not in spared] for cell in clean.cells])

    def hooks(self, start: int, end: int) -> Hooks:
        removals = []
        for index, layer in enumerate(self._off.layers):
            tokens = {position: self.removed[position][index] for position in range(start, end)}
            removals += self._editor.removals(tokens, layer, self._off.jacobian)
        return super().hooks(start, end)._replace(edits=(*removals, *self.edits))
