"""EmbeddingGemma is Gemma 3 with attention both ways. Only GGUF gives it a name of its own."""

from dataclasses import replace

from gemma_engine.models.common import GgufHeader
from gemma_engine.models.gemma3 import Gemma3, bidirectional
from gemma_engine.types import ModelConfig


class EmbeddingGemma(Gemma3):
    name = "gemma-embedding"
    title = "EmbeddingGemma"
    hf_model_types = ()
    embedding_prompts = (("query", "task: search result | query: "), ("document", "title: none | text: "))

    def __init__(self) -> None:
        self.presets = {}

    def config_from_gguf(self, header: GgufHeader) -> ModelConfig:
        causal = replace(header, settings={**header.settings, "attention.causal": True})
        return replace(bidirectional(super().config_from_gguf(causal)), family=Gemma3.name)


FAMILY = EmbeddingGemma()
