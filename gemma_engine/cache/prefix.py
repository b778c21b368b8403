"""A run of tokens as the cache sees it: how far it has been computed, and what its pages are called."""

import hashlib
from array import array
from collections.abc import Iterable

from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import Span


class CachedTokens:
    def __init__(
        self, tokens: Iterable[int], output_from: int, scope: bytes | None, spans: tuple[Span, ...] = ()
    ) -> None:
        """Pages are shared only within one `scope`. With None, its tokens do not tell what they hold."""
        self.tokens = array("i", tokens)
        self.spans = spans
        self.output_from = output_from  # the first position whose output is still wanted, so no hit passes it
        self.given = len(self.tokens)  # at the start; any later ones were generated
        self.computed = 0  # tokens whose keys and values are in the cache
        self.fork = 0  # where it parts from the tokens that the cache had seen before it
        # What was learnt while it waited, so that its prefix is not walked again at every step.
        self.cached_pages: int | None = None
        # Free pages in each cache group, for it and those admitted with it.
        self.pages_needed: tuple[int, ...] = ()
        self.shares_pages = scope is not None
        self._keys = [hashlib.blake2b(scope or b"").digest()]

    def page_key(self, index: int) -> bytes:
        """Names a full page by all the tokens and spans up to its end, on which its contents depend."""
        while len(self._keys) <= index + 1:
            start = (len(self._keys) - 1) * PAGE_TOKENS
            content = self.tokens[start : start + PAGE_TOKENS].tobytes()
            for span in self.spans:
                if span.overlaps(start, start + PAGE_TOKENS):
                    content += span.start.to_bytes(4) + span.digest
            self._keys.append(hashlib.blake2b(self._keys[-1] + content, digest_size=16).digest())
        return self._keys[index + 1]
