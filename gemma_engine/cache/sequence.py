"""A run of tokens, how far it has been computed, and the pages that hold that work."""

import hashlib
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gemma_engine.cache.layout import PAGE_TOKENS

NO_PAGE = -1


class PageTables(NamedTuple):
    """Entry i holds positions from i * PAGE_TOKENS. Local pages behind the window are `NO_PAGE`."""

    global_: "array[int]"
    local: "array[int]"


class Edit(NamedTuple):
    """Adds `(h . u) * w` to each of a sequence's outputs h of that layer; with no u, `|h| * w`."""

    layer: int
    u: np.ndarray | None
    w: np.ndarray


class Sequence:
    def __init__(
        self, id: str, tokens: Iterable[int], read_from: int, priority: int = 0, scope: bytes = b""
    ) -> None:
        self.id = id
        self.priority = priority
        self.tokens = array("i", tokens)
        self.drafts: list[int] = []  # guesses at the next tokens, to be checked by the coming step
        self.read_from = read_from  # the first position whose output is still wanted
        self.watched_layers: tuple[int, ...] = ()
        self.watch_from = 0  # the first position where their outputs are still wanted
        self.edits: list[Edit] = []
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.cached_tokens: int | None = None  # what the prefix cache supplied at its first admission
        self.pages = PageTables(array("i"), array("i"))
        self._scope = scope
        self._keys: list[bytes] = []

    def watch(self, layers: tuple[int, ...], first_position: int) -> None:
        self.watched_layers, self.watch_from = layers, first_position
        self.read_from = min(self.read_from, first_position)

    @property
    def shares_pages(self) -> bool:
        """An edited sequence's keys and values are not those that its tokens name."""
        return not self.edits

    def page_key(self, index: int) -> bytes:
        """Names a full page by all the tokens up to its end, on which its keys and values depend."""
        while len(self._keys) <= index:
            start = len(self._keys) * PAGE_TOKENS
            content = self.tokens[start : start + PAGE_TOKENS].tobytes()
            before = self._keys[-1] if self._keys else hashlib.blake2b(self._scope).digest()
            self._keys.append(hashlib.blake2b(before + content, digest_size=16).digest())
        return self._keys[index]
