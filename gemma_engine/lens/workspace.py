"""Workspace off: which tokens to remove at each position and layer, and the edits that remove them."""

from collections.abc import Collection

from gemma_engine.execution.hooks import Edit, Hooks
from gemma_engine.lens.editor import Editor
from gemma_engine.lens.probe import Probe
from gemma_engine.types import Chunk, Column, Watch, WorkspaceOff


class AblatingProbe(Probe):
    """It keeps only the tokens, which take little memory, and works out their directions as needed."""

    def __init__(self, watch: Watch | None, unsent_from: int, off: WorkspaceOff, editor: Editor) -> None:
        super().__init__(watch, unsent_from)
        self.removed: list[list[list[int]]] = []  # by position and layer
        self._off, self._editor = off, editor
        self._latest: tuple[range, list[Edit]] = range(0), []  # a position is repeated while the twin goes on

    def choose(self, clean: Column, spared: Collection[int]) -> None:
        """For the next position, from what the lens has read there in a stream with no edits."""
        self.removed.append([[token for token, _ in cell.top if token not in spared] for cell in clean.cells])

    def hooks(self, chunk: Chunk) -> Hooks:
        if (positions := range(chunk.start, chunk.end)) != self._latest[0]:
            edits = []
            for index, layer in enumerate(self._off.layers):
                tokens = {position: self.removed[position][index] for position in positions}
                edits += self._editor.span_removals(tokens, layer, self._off.jacobian)
            self._latest = positions, edits
        return super().hooks(chunk)._replace(edits=[*self._latest[1], *self.edits])
