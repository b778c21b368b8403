"""What goes into an embedding model, and what comes out. Needs no JAX."""

from collections.abc import Callable

import numpy as np

from gemma_engine.errors import RequestError
from gemma_engine.text import ChatOptions, Message, Tokenizer
from gemma_engine.text.chat import FIXED_DATE
from gemma_engine.types import Embedder

Encode = Callable[[str], tuple[int, ...]]  # a text, with all that goes around it


def named_prompt(embedder: Embedder, name: str | None) -> str:
    prompts = dict(embedder.prompts)
    if name is not None and name not in prompts:
        raise RequestError(
            f"the model has no prompt {name[:200]!r}; it has: {', '.join(prompts) or 'none'}", "prompt_name"
        )
    return embedder.default_prompt if name is None else prompts[name]


def encode_text(tokenizer: Tokenizer, embedder: Embedder, prompt: str, text: str) -> tuple[int, ...]:
    if embedder.lowercases:
        prompt, text = prompt.lower(), text.lower()
    if embedder.is_chat:
        system = [Message("system", prompt)] if prompt else []
        return tokenizer.encode_chat([*system, Message("user", text)], ChatOptions(today=FIXED_DATE))
    tokens = tokenizer.encode_prompt(prompt + text).tokens
    return tokens if embedder.end_token is None else (*tokens, embedder.end_token)


def pair_encoder(tokenizer: Tokenizer, embedder: Embedder, query: str, most_tokens: int | None) -> Encode:
    """For a cross-encoder: from a document, of which it keeps `most_tokens`, to that after the query."""
    assert embedder.pairing
    opening = tokenizer.encode_prompt(tokenizer.encode_plain(query, "query")).tokens
    opening += embedder.pairing.separator
    ending = () if embedder.end_token is None else (embedder.end_token,)
    return lambda document: (*opening, *tokenizer.encode_plain(document, "documents")[:most_tokens], *ending)


def encode_truncated(
    tokenizer: Tokenizer, embedder: Embedder | None, encode: Encode, text: str, most: int, param: str
) -> tuple[int, ...]:
    """With the end of the text cut off, and all that `encode` puts around it kept."""
    text = text[: most * tokenizer.max_token_bytes]
    if len(tokens := encode(text)) <= most:
        return tokens
    if embedder and not embedder.is_chat:
        # By tokens, since BERT's lose a text's spacing, and would not come back from their spelling.
        if len(encode("")) >= most:
            raise _cut_to_nothing(encode, most, param)
        return tokens[:most] if embedder.end_token is None else (*tokens[: most - 1], embedder.end_token)
    own = tokenizer.encode(text)
    while (excess := len(tokens) - most) > 0:
        own = own[:-excess]
        if not (text := tokenizer.decode(own)):
            raise _cut_to_nothing(encode, most, param)
        tokens = encode(text)
    return tokens


def _cut_to_nothing(encode: Encode, most: int, param: str) -> RequestError:
    return RequestError(
        f"{param} would be cut to nothing: the limit is {most} tokens, and the query or prompt that "
        f"goes with it takes {len(encode(''))}. Shorten that, or raise truncate_prompt_tokens",
        param,
    )


def unit_vector(vector: np.ndarray) -> np.ndarray:
    wide = vector.astype(np.float64)
    return (wide / (np.sqrt(np.square(wide).sum()) or 1)).astype("<f4")
