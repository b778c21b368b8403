"""A loaded model's card, and its fingerprint: a digest of all that could give a request another answer."""

import hashlib
from collections.abc import Mapping, Sequence
from importlib import metadata

import llguidance
import numpy as np
import PIL

from gemma_engine import __version__
from gemma_engine.core.card import ModelCard
from gemma_engine.core.opened_model import OpenedModel
from gemma_engine.layers.decoder import rope_frequencies
from gemma_engine.lens.file import describe_lens
from gemma_engine.lens.jacobians import Jacobians
from gemma_engine.loading import Checkpoint, Weights
from gemma_engine.loading.towers import NoTower, audio_config, vision_config
from gemma_engine.ops import Ops
from gemma_engine.readouts.embedding import DenseLayer
from gemma_engine.types import Sense

_CHANGED_TOWER = NoTower("its adapter changes that tower. Merge the two, and serve the result")


def shared_identity(
    opened: OpenedModel,
    ops: Ops,
    weights: Weights,
    *,
    is_screened: bool,
    tower_weights: Mapping[Sense, Weights],
    jacobians: Jacobians | None,
    dense: Sequence[DenseLayer],
) -> dict[str, object]:
    """The part of a fingerprint that a model and its adapters have in common."""
    config = opened.checkpoint.config
    has_bf16 = any(each.has_bf16 for each in (weights, *tower_weights.values()))
    identity: dict[str, object] = {
        "releases": (__version__, np.__version__, llguidance.__version__),
        "arithmetic": ops.arithmetic(has_bf16),
        "libm": [np.asarray(rope_frequencies(spec)).tobytes() for spec in config.distinct_specs],
        "model": (weights.digest, config, opened.plan.context),
        "switches": (is_screened, opened.options.introspection),
        "embedder": (opened.checkpoint.embedder, [layer.digest for layer in dense]),
    }
    if head := opened.decision_head:
        identity["decision head"] = head.weights.tobytes(), head.temperature
    if jacobians:
        identity["lens"] = jacobians.digest
    if vision := vision_config(opened.towers):
        identity["tower"] = vision, tower_weights["images"].digest, PIL.__version__
    if audio := audio_config(opened.towers):
        identity["audio tower"] = audio, tower_weights["audio"].digest, metadata.version("av")
    return identity


def describe(
    opened: OpenedModel,
    ops: Ops,
    identity: dict[str, object],
    longest_chunk: int,
    checkpoint: Checkpoint,
    lora_digest: str,
) -> ModelCard:
    """`checkpoint` is the opened one, or that as an adapter changes it."""
    base = opened.checkpoint
    own = lora_digest, checkpoint.tokenizer.digest, checkpoint.defaults, sorted(checkpoint.stop_tokens)
    towers = {**opened.towers, **dict.fromkeys(checkpoint.changed_towers, _CHANGED_TOWER)}
    reasons = {sense: tower.reason for sense, tower in towers.items() if isinstance(tower, NoTower)}
    return ModelCard(
        tokenizer=checkpoint.tokenizer,
        vocab_size=base.config.vocab_size,
        context=opened.plan.context,
        defaults=checkpoint.defaults,
        stop_tokens=checkpoint.stop_tokens,
        precision=opened.plan.precision,
        kernels=ops.name,
        fingerprint=_digest(identity, own)[:16],
        codes=tuple(opened.codes),
        question_context=opened.decision_head.max_length if opened.decision_head else None,
        lens=describe_lens(base.config, opened.lens_file) if opened.options.introspection else None,
        adapter=None if checkpoint is base else _digest(own, checkpoint.changed_towers),
        embedder=base.embedder,
        only_decides=base.decision_head is not None,
        tower=vision_config(towers),
        no_images=reasons.get("images", ""),
        audio_tower=audio_config(towers),
        no_audio=reasons.get("audio", ""),
        cache=opened.plan.layout,
        longest_chunk=longest_chunk,
        family=base.config.family,
        num_parameters=base.architecture.num_parameters,
        weight_bytes=opened.plan.weight_bytes,
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
