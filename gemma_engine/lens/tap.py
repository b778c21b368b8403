"""One sequence's use of the lens: the hooks that its chunks need, and the columns that it has yet to send."""

from collections.abc import Sequence

from gemma_engine.types import Column, Edit, Hooks, Watch


class Tap:
    def __init__(self, watch: Watch | None, edits: Sequence[Edit] = (), unsent_from: int = 0) -> None:
        self.watch = watch
        self.edits = tuple(edits)
        # Each position is watched once, however often it is computed.
        self.next_position = max(unsent_from, watch.first_position) if watch else unsent_from
        self._columns: list[Column] = []

    @property
    def frontier(self) -> int | None:
        """The first position whose hooks are not known yet, if there is one."""
        return None

    def hooks(self, start: int, end: int) -> Hooks:
        """For a chunk of these positions."""
        if not self.watch:
            return Hooks(self.edits)
        return Hooks(self.edits, self.watch.layers, range(max(start, self.next_position), end))

    def add(self, column: Column) -> None:
        self._columns.append(column)
        self.next_position = column.position + 1

    def take_columns(self) -> list[Column]:
        columns = self._columns
        self._columns = []
        return columns
