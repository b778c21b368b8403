"""Which tokens a grammar allows next, through llguidance."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from types import SimpleNamespace

import llguidance
import numpy as np

from gemma_engine.text import Tokenizer

# Its default budgets hold one mask to about 15 ms. Verbose errors would quote the user's grammar and text.
LIMITS = llguidance.LLParserLimits(verbose_errors=False)

_mask_threads = ThreadPoolExecutor(4, "masks")  # few, since they take the cores from the kernels


class Constraint:
    """One reply's place in its grammar. Building it can take a second, during which the GIL is released."""

    def __init__(self, vocabulary: llguidance.LLTokenizer, grammar: str, generated: Sequence[int]) -> None:
        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        self._mask: Future[np.ndarray] = Future()
        self._mask.set_result(self._next_mask(list(generated)))

    @property
    def allowed(self) -> np.ndarray:
        """Bit i % 16 of word i // 16 is for token i."""
        return self._mask.result()

    @property
    def error(self) -> str:
        self._mask.result()
        return self._matcher.get_error()

    def advance(self, token: int) -> None:
        """The next mask is made meanwhile, since it is not needed until the model has run again."""
        self._mask.result()
        self._mask = _mask_threads.submit(self._next_mask, [token])

    def _next_mask(self, tokens: list[int]) -> np.ndarray:
        self._matcher.consume_tokens(tokens)
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint16)


class GrammarVocabularies:
    """One for each set of stop tokens, built when first wanted. That holds the GIL for up to a second."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._build = cache(partial(grammar_vocabulary, tokenizer, size))
        self._lock = threading.Lock()

    def of(self, stop_tokens: frozenset[int]) -> llguidance.LLTokenizer:
        with self._lock:
            return self._build(stop_tokens or frozenset({0}))  # a model with none is refused grammars


def grammar_vocabulary(
    tokenizer: Tokenizer, size: int, stop_tokens: Collection[int]
) -> llguidance.LLTokenizer:
    spellings = [tokenizer.token_bytes(token) for token in range(size)]
    unspelt = {token for token, spelling in enumerate(spellings) if not spelling}
    special = {token for token in (*tokenizer.special_tokens, *stop_tokens, *unspelt) if token < size}
    by_byte = {
        spelling[0]: token
        for token, spelling in enumerate(spellings)
        if len(spelling) == 1 and token not in special
    }

    class Source(SimpleNamespace):
        def __call__(self, text: str) -> list[int]:
            """Forced text is split as the model would split it, where that spells it exactly."""
            data = text.encode()
            tokens = tokenizer.encode(text)
            if special.isdisjoint(tokens) and b"".join(map(tokenizer.token_bytes, tokens)) == data:
                return tokens
            return [by_byte[byte] for byte in data if byte in by_byte]

    for token in special:
        spellings[token] = b"<[%d]>" % token
    source = Source(
        tokens=spellings,
        special_token_ids=sorted(special),
        eos_token_id=min(stop_tokens),
        bos_token_id=None,
    )
    vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=sorted(stop_tokens))
    spellings.clear()  # it has copied them, yet keeps the source
    return vocabulary
