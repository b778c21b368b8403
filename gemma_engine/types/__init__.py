"""Plain data that every package shares. None of it needs JAX."""

from gemma_engine.types.engine import EngineOptions, EngineStats
from gemma_engine.types.events import Decision, FinishReason, Logprob, TokenEvent
from gemma_engine.types.lens import (
    MAX_INTERVENTIONS,
    WORKSPACE_TOKENS,
    Cell,
    Column,
    Intervention,
    Watch,
    WorkspaceOff,
)
from gemma_engine.types.model import (
    PRECISIONS,
    WHOLE_PROMPT,
    Activation,
    CacheSpec,
    Embedder,
    Experts,
    LayerSpec,
    ModelConfig,
    Precision,
    Recurrence,
    Rope,
    WeightType,
)
from gemma_engine.types.request import Defaults, Guidance, Penalties, Question, Request, Sampling
from gemma_engine.types.step import Chunk, SequenceId, StepPlan
from gemma_engine.types.vision import Detail, ImageSpan, TowerConfig

__all__ = [
    "MAX_INTERVENTIONS",
    "PRECISIONS",
    "WHOLE_PROMPT",
    "WORKSPACE_TOKENS",
    "Activation",
    "CacheSpec",
    "Cell",
    "Chunk",
    "Column",
    "Decision",
    "Defaults",
    "Detail",
    "Embedder",
    "EngineOptions",
    "EngineStats",
    "Experts",
    "FinishReason",
    "Guidance",
    "ImageSpan",
    "Intervention",
    "LayerSpec",
    "Logprob",
    "ModelConfig",
    "Penalties",
    "Precision",
    "Question",
    "Recurrence",
    "Request",
    "Rope",
    "Sampling",
    "SequenceId",
    "StepPlan",
    "TokenEvent",
    "TowerConfig",
    "Watch",
    "WeightType",
    "WorkspaceOff",
]
