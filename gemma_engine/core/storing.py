"""Opening the prefix store for a loaded model."""

import hashlib
from collections.abc import Callable

from gemma_engine.cache.manager import CacheManager
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.cache.store import Folder, PrefixStore
from gemma_engine.core.budget import Pacer
from gemma_engine.core.loaded_model import LoadedModel
from gemma_engine.types import Chunk, SequenceId

SAMPLE_TOKENS = 8  # within one page


def open_store(model: LoadedModel, pacer: Pacer, clock: Callable[[], float]) -> PrefixStore | None:
    """Before any page is in use. It runs a step, which also tells the pacer what computing costs."""
    if not model.options.prefix_store or model.card.embedder:
        return None
    started = clock()
    sample = _sample_digest(model)
    pacer.learn(SAMPLE_TOKENS, clock() - started)
    store = PrefixStore(Folder.of(model.options), model.runner.page_memory(), sample, clock)
    store.fingerprints |= model.adapters.fingerprints
    return store


def _sample_digest(model: LoadedModel) -> bytes:
    """Of a page that this code has computed. A fingerprint covers replies, but not how a page is laid out."""
    cache = CacheManager(model.layout, model.options.replace(prefix_cache=False, prefix_store=None))
    sequence = CachedTokens(range(SAMPLE_TOKENS), SAMPLE_TOKENS, scope=None)
    cache.admit([sequence])
    cache.reserve(sequence, SAMPLE_TOKENS)
    memory = model.runner.page_memory()
    for pages in memory:
        pages[:, 0] = 0  # the first of a new cache, which the sequence has
    for start in range(0, SAMPLE_TOKENS, model.options.step_size):
        tokens = tuple(sequence.tokens[start : start + model.options.step_size])
        model.runner.run((Chunk(SequenceId(""), start, tokens, range(0), cache.page_tables(sequence)),))
        cache.advance(sequence, start + len(tokens))
    return hashlib.sha256(b"".join(pages[:, 0].tobytes() for pages in memory)).digest()
