"""Plain data that every package shares. None of it needs JAX."""

from gemma_engine.types.engine import EngineStats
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
    KeyValueSpec,
    LayerSpec,
    ModelConfig,
    Precision,
    Recurrence,
    Rope,
    StateSpec,
    WeightType,
)
from gemma_engine.types.options import USUAL_STEP_TOKENS, EngineOptions
from gemma_engine.types.request import Defaults, Guidance, Penalties, Question, Request, Sampling
from gemma_engine.types.seat import Seat
from gemma_engine.types.span import Span
from gemma_engine.types.step import (
    BASE_MODEL,
    MAX_GROUP_SIZE,
    Chunk,
    Edit,
    Hooks,
    SequenceId,
    SoftRun,
    StepPlan,
)
from gemma_engine.types.vision import Detail, TowerConfig, View

__all__ = [
    "BASE_MODEL",
    "MAX_GROUP_SIZE",
    "MAX_INTERVENTIONS",
    "PRECISIONS",
    "USUAL_STEP_TOKENS",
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
    "Edit",
    "Embedder",
    "EngineOptions",
    "EngineStats",
    "Experts",
    "FinishReason",
    "Guidance",
    "Hooks",
    "Intervention",
    "KeyValueSpec",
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
    "Seat",
    "SequenceId",
    "SoftRun",
    "Span",
    "StateSpec",
    "StepPlan",
    "TokenEvent",
    "TowerConfig",
    "View",
    "Watch",
    "WeightType",
    "WorkspaceOff",
]
