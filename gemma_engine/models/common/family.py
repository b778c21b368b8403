"""All that sets one family of models apart from the others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gemma_engine import text
from gemma_engine.layers import DecoderContext, Lazy, PagedCache, Weight
from gemma_engine.models.common.gguf_header import GgufHeader
from gemma_engine.models.common.hearing import Hearing
from gemma_engine.models.common.hf_settings import HfSettings
from gemma_engine.models.common.tensor_names import TensorNames
from gemma_engine.models.common.vision import Vision
from gemma_engine.text.chat import ChatFormat
from gemma_engine.text.markup import Markup
from gemma_engine.text.template import JinjaFormat
from gemma_engine.types import AudioConfig, Defaults, LayerSpec, ModelConfig, TowerConfig


@dataclass(frozen=True)
class Preset:
    """A published model that `--model` knows by a short name, and `random:` by the same."""

    served_name: str
    config: ModelConfig
    hf_repo: str
    kaggle_handle: str
    gguf_repo: str  # a conversion that needs no account
    lens: str | None = None  # OWNER/REPOSITORY/FILE of a published Jacobian lens
    is_gated: bool = True  # `hf_repo` needs an account
    tower: TowerConfig | None = None
    audio_tower: AudioConfig | None = None


class Family(ABC):
    name: str  # GGUF's `general.architecture`
    title: str  # for messages
    hf_model_types: tuple[str, ...]
    hf_defaults: Mapping[str, Any]  # a config.json may omit whatever equals the default of its class
    tensor_names: Mapping[str, TensorNames]  # by role: see `Weight.parts`

    gain_offset = 0.0  # added to the stored weights of norms, except in a GGUF, whose converter has done so
    hf_conversions: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {}  # by role; a GGUF has had them
    gguf_pairs_rope_rows = False  # whether the converter made RoPE's partners neighbours in queries and keys
    defaults = Defaults()  # where the model's files are silent
    # Besides those that are declared. If there are none, ends of turns are found by name.
    stop_tokens: frozenset[int] = frozenset()
    markup = Markup()
    visions: tuple[Vision, ...] = ()  # the towers that its decoder may have
    hearings: tuple[Hearing, ...] = ()
    gguf_embedder: str | None = None  # the family of a GGUF file that has this one's name, and pools
    embedding_prompts: tuple[tuple[str, str], ...] = ()  # which a GGUF file does not keep
    ranking_head: tuple[TensorNames, ...] = ()  # a cross-encoder's two dense layers, less ".weight"
    other_heads: tuple[str, ...] = ()  # how the names begin of tensors that an embedder's files may keep too
    tokenizer_bytes_per_token = 0  # of memory, beyond the little that every process is allowed
    presets: Mapping[str, Preset] = {}
    lens_bands: Mapping[tuple[int, int], tuple[int, int]] = {}  # by depth and width, where one is published

    @abstractmethod
    def layer_weights(self, width: int, spec: LayerSpec) -> dict[str, Weight]: ...

    @abstractmethod
    def forward(self, ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Lazy, PagedCache]:
        """The residual stream and the cache after one layer. A row's result must depend on no other row."""

    def config_from_hf(self, settings: HfSettings) -> ModelConfig:
        return settings.config(self.name)

    def config_from_gguf(self, header: GgufHeader) -> ModelConfig:
        return header.config(self.name)

    @staticmethod
    def vocab_size(embedding_rows: int) -> int:
        """How many of the rows are tokens that may be drawn."""
        return embedding_rows

    def with_added_tokens(self, config: ModelConfig, added: Mapping[int, str], rows: int) -> ModelConfig:
        """A fine-tune's tokens may lie in rows of the embedding that `vocab_size` took for padding."""
        return config

    def tokenizer_from_folder(self, folder: Path, config: ModelConfig) -> text.Tokenizer:
        """By default, with the chat template that the model's files hold."""
        return text.tokenizer_from_folder(folder, self.markup)

    def tokenizer_from_gguf(self, metadata: Mapping[str, Any], config: ModelConfig) -> text.Tokenizer:
        return text.tokenizer_from_gguf(metadata, self.markup)

    def chat_format(self, template: JinjaFormat) -> ChatFormat:
        """A fine-tune's template, with whatever the family needs that it may lack."""
        return template

    def byte_tokenizer(self, config: ModelConfig) -> text.Tokenizer:
        """For random weights, which come with no files. Only a family with presets needs one."""
        raise NotImplementedError
