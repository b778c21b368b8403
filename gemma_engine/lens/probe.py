"""One request's use of the lens: the hooks that its chunks need, and the columns that it has yet to send."""

from gemma_engine.execution.hooks import Edit, Hooks
from gemma_engine.types import Chunk, Column, Watch


class Probe:
    def __init__(self, watch: Watch | None, unsent_from: int = 0, branch: int = 0) -> None:
        """It watches the request's sequence of that `branch`."""
        self.watch, self._branch = watch, branch
        self.edits: list[Edit] = []  # set before the request first runs
        self.next_position = max(unsent_from, watch.first_position if watch else 0)
        self._columns: list[Column] = []

    def positions(self, chunk: Chunk) -> range:
        """Those that it watches. Each is watched once, however often it is computed."""
        is_watched = self.watch and chunk.sequence.branch == self._branch
        return range(max(chunk.start, self.next_position), chunk.end if is_watched else 0)

    def hooks(self, chunk: Chunk) -> Hooks:
        return Hooks(self.edits, self.watch.layers if self.watch else (), self.positions(chunk))

    def add(self, column: Column) -> None:
        self._columns.append(column)
        self.next_position = column.position + 1

    def take_columns(self) -> list[Column]:
        columns, self._columns = self._columns, []
        return columns
