"""A run of tokens as the cache sees it: how far it has been computed, and what its pages are called."""

import hashlib
from array import array
from collections.abc import Iterable

from gemma_engine.cache.layout import pages_for
from gemma_engine.cache.sections import pages_of, sections_in
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import BASE_MODEL, Request, Span

OPENING_TOKENS = 8  # at a chat's end, such as an empty thought, which its next turn leaves out


class CachedTokens:
    def __init__(
        self,
        tokens: Iterable[int],
        output_from: int,
        scope: bytes | None,
        spans: tuple[Span, ...] = (),
        adapter: int = BASE_MODEL,
    ) -> None:
        """Pages are shared only within one `scope`. With None, its tokens do not tell what they hold."""
        self.tokens = array("i", tokens)
        self.spans = spans
        self.adapter = adapter
        self.output_from = output_from  # the first position whose output is still wanted, so no hit passes it
        self.given = len(self.tokens)  # at the start; any later ones were generated
        self.computed = 0  # tokens whose keys and values are in the cache
        self.fork = 0  # where it parts from the tokens that the cache had seen before it
        # What was learnt while it waited, so that its prefix is not walked again at every step.
        self.cached_pages: int | None = None
        self.has_leader = False  # which is computing more of its prefix
        # Free pages in each cache group, for it and those admitted with it.
        self.pages_needed: tuple[int, ...] = ()
        self.shares_pages = scope is not None
        self._keys = [hashlib.blake2b(scope or b"").digest()]
        self._span_names: dict[int, bytes] = {}  # of those that overlap each page
        for span in spans:
            for index in range(span.start // PAGE_TOKENS, pages_for(span.stop)):
                self._span_names[index] = (
                    self._span_names.get(index, b"") + span.start.to_bytes(4) + span.digest
                )

    def page_key(self, index: int) -> bytes:
        """Names a full page by all the tokens and spans up to its end, on which its contents depend."""
        while (page := len(self._keys) - 1) <= index:
            tokens = self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
            content = self._keys[-1] + tokens.tobytes() + self._span_names.get(page, b"")
            self._keys.append(hashlib.blake2b(content, digest_size=16).digest())
        return self._keys[index + 1]

    def mark(self, section: int) -> int:
        """A short name for its prefix up to the end of that section. Only estimates rest on it."""
        return int.from_bytes(self.page_key(pages_of(section)[-1])[:8])


def marks_of(request: Request) -> list[int]:
    """One for each section of its prompt that a cache could supply."""
    if request.interventions or request.prompt_logprobs or request.workspace_off:
        return []
    spans = tuple(map(request.scoped, request.spans))
    prompt = CachedTokens(request.prompt, len(request.prompt) - 1, request.prefix_scope, spans)
    return [prompt.mark(section) for section in range(sections_in(prompt.output_from))]
