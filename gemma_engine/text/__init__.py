"""Text in and out: tokenizers, chat formats, incremental decoding and stop strings. Needs no JAX."""

from gemma_engine.text.chat import Call, ChatOptions, Message, without_thinking
from gemma_engine.text.loading import tokenizer_from_folder, tokenizer_from_gguf
from gemma_engine.text.stream import TextStream
from gemma_engine.text.tokenizer import Prompt, Tokenizer
from gemma_engine.text.transcript import Transcript

__all__ = [
    "Call",
    "ChatOptions",
    "Message",
    "Prompt",
    "TextStream",
    "Tokenizer",
    "Transcript",
    "tokenizer_from_folder",
    "tokenizer_from_gguf",
    "without_thinking",
]
