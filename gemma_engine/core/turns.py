"""Whose turn it is, among the owners of requests who want the same thing."""


class Turns:
    """The owner who has had the least work goes first. This is start-time fair queueing."""

    def __init__(self) -> None:
        self._had: dict[str, float] = {}
        self._level = 0.0  # what the owner who was served last had had by then

    def had(self, owner: str) -> float:
        return self._had.get(owner, 0.0)

    def charge(self, owner: str, work: float) -> None:
        """One who was away counts as level with the rest, or an idle month would buy it the next."""
        self._level = max(self._level, self.had(owner))
        self._had[owner] = self._level + work
