"""From image files in a conversation to the spans of a prompt. Needs no JAX."""

from gemma_engine.images.decoding import Picture
from gemma_engine.images.prompt import ChatPrompt, check_pictures, encode_chat

__all__ = ["ChatPrompt", "Picture", "check_pictures", "encode_chat"]
