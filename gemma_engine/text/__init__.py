"""Text in and out: tokenizers, chat formats, incremental decoding and stop strings. Needs no JAX."""

from gemma_engine.text.chat import Message
from gemma_engine.text.loading import (
    byte_tokenizer,
    gemma_tokenizer,
    tokenizer_from_folder,
    tokenizer_from_gguf,
)
from gemma_engine.text.stream import TextStream
from gemma_engine.text.tokenizer import Prompt, Tokenizer

__all__ = [
    "Message",
    "Prompt",
    "TextStream",
    "Tokenizer",
    "byte_tokenizer",
    "gemma_tokenizer",
    "tokenizer_from_folder",
    "tokenizer_from_gguf",
]
