"""From a model's name to compiled programs. Whatever can be refused is refused before weights are read."""

import hashlib
import logging
import os
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import llguidance
import numpy as np
import PIL

from gemma_engine import __version__, kernels
from gemma_engine.cache.layout import CacheLayout
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import ModelError
from gemma_engine.execution.head import Head
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.execution.tower_runner import TowerRunner
from gemma_engine.kernels.layout import Updates
from gemma_engine.layers.decoder import rope_frequencies
from gemma_engine.lens.editor import Editor
from gemma_engine.lens.file import describe_lens, open_lens
from gemma_engine.lens.jacobians import Jacobians
from gemma_engine.lens.reader import LensReader
from gemma_engine.loading import Checkpoint, Weights, load_weights, open_adapters
from gemma_engine.loading.draft import (
    MOST_DRAFTED_SEQUENCES,
    NoDraft,
    draft_layout,
    draft_precision,
    open_draft,
    without_drafter,
)
from gemma_engine.loading.formats.tower import StoredTower
from gemma_engine.loading.memory_plan import plan_memory
from gemma_engine.loading.opening import fetch_checkpoint
from gemma_engine.loading.packing.layout import plan_layout
from gemma_engine.loading.packing.updates import pack_adapters
from gemma_engine.loading.packing.weights import load_tower
from gemma_engine.loading.vision import TextOnly, usable_tower
from gemma_engine.models import VISIONS
from gemma_engine.ops import Ops
from gemma_engine.ops.native import NativeOps
from gemma_engine.ops.reference import ReferenceOps
from gemma_engine.readouts.codes import CodeHead, find_codes, read_trained_head
from gemma_engine.readouts.embedding import DenseLayer
from gemma_engine.sampling import Sampler, native, reference
from gemma_engine.sampling.constraint import grammar_vocabulary
from gemma_engine.speculation.assistant import Assistant
from gemma_engine.speculation.draft_model import DraftModel
from gemma_engine.system.cores import physical_cores, usable_cores
from gemma_engine.system.memory import Reservation, release_free_memory
from gemma_engine.types import EngineOptions

logger = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    card: ModelCard
    layout: CacheLayout
    weights: Weights
    ops: Ops
    runner: ModelRunner
    head: Head
    code_head: CodeHead
    dense: list[DenseLayer]
    lens: LensReader
    editor: Editor
    grammar_vocabularies: dict[frozenset[int], llguidance.LLTokenizer]  # by stop tokens
    draft: DraftModel | Assistant | None
    reservation: Reservation
    tower: TowerRunner | None


def load_model(model: str, options: EngineOptions) -> LoadedModel:
    ops, sampler = _start_kernels(options)
    checkpoint = fetch_checkpoint(model, partial(plan_memory, options=options))
    if checkpoint.embedder:
        options = _for_embedding(options)
    if checkpoint.readout:
        options = replace(options, introspection=False, lens=None)
    draft = open_draft(options.draft_model, checkpoint)
    adapters = open_adapters(options.adapters, checkpoint)
    plan = plan_memory(checkpoint, options, draft=draft, adapters=adapters.values())
    config, tokenizer, layout = checkpoint.config, checkpoint.tokenizer, plan.layout
    stored_tower = usable_tower(plan.tower, checkpoint)
    if isinstance(stored_tower, TextOnly) and stored_tower.warning:
        logger.warning(stored_tower.warning)
    reservation = Reservation(layout.size_in_bytes)
    if layout.context < (options.max_context or config.context):
        logger.warning(
            "Memory allows a context of %d tokens, not the model's %d.", layout.context, config.context
        )
    codes = find_codes(tokenizer)
    trained = (
        read_trained_head(folder, config, codes)
        if (folder := options.decision_head or checkpoint.readout)
        else None
    )
    lens_file = open_lens(options.lens, checkpoint) if options.lens else None
    jacobians = Jacobians(lens_file, config.width) if lens_file else None
    updates, (own_updates, *adapter_digests) = pack_adapters([checkpoint, *adapters.values()])
    packed = load_weights(checkpoint, options.precision, physical_cores()[0].numa_node)
    # Built now, because it holds the GIL for a second. A model with no stop token is refused grammars.
    vocabularies = {
        stop_tokens: grammar_vocabulary(tokenizer, config.vocab_size, stop_tokens or {0})
        for stop_tokens in {
            each.stop_tokens for each in (checkpoint, *adapters.values()) if not each.embedder
        }
    }
    release_free_memory()
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        dense = [DenseLayer(each, ops) for each in checkpoint.dense]
        tower, tower_identity = _load_tower(stored_tower, ops, options)
    screened = options.screened_head and "screen" in packed.arrays and options.ops == "native"

    # All that could give the same request another answer.
    identity = (
        (__version__, np.__version__, llguidance.__version__, screened),
        ops.arithmetic(bf16="bf16" in packed.types or jacobians is not None or bool(dense or tower)),
        [np.asarray(rope_frequencies(spec)).tobytes() for spec in config.distinct_specs],  # from libm
        trained and (trained.weights.tobytes(), trained.temperature),
        (options.introspection, jacobians and jacobians.digest),
        (packed.digest, config, layout.context),
        (checkpoint.embedder, [each.digest for each in dense]),
        tower_identity,
    )
    card = ModelCard(
        tokenizer=tokenizer,
        vocab_size=config.vocab_size,
        context=layout.context,
        defaults=checkpoint.defaults,
        stop_tokens=checkpoint.stop_tokens,
        precision=packed.precision,
        kernels=ops.name,
        fingerprint=_fingerprint(identity, checkpoint, own_updates),
        codes=tuple(codes),
        question_context=trained.max_length if trained else None,
        lens=describe_lens(config, lens_file) if options.introspection else None,
        embedder=checkpoint.embedder,
        only_decides=bool(checkpoint.readout),
        **_vision_of(checkpoint, stored_tower),
    )
    adapted = {
        name: replace(
            card,
            adapter=name,
            tokenizer=adapter.tokenizer,
            defaults=adapter.defaults,
            stop_tokens=adapter.stop_tokens,
            fingerprint=_fingerprint(identity, adapter, digest),
            **_vision_of(adapter, stored_tower),
        )
        for (name, adapter), digest in zip(adapters.items(), adapter_digests, strict=True)
    }
    card = replace(card, adapters=adapted)
    with jax.default_device(cpu):
        arrays = jax.device_put(packed.arrays, cpu)  # aligned arrays are shared, not copied
        runner = ModelRunner(
            checkpoint.architecture,
            arrays,
            ops,
            layout,
            options,
            _on_device(updates),
            tower.config if tower else None,
        )
        head = Head(checkpoint.architecture, arrays, ops, sampler, screened)
        code_head = trained or CodeHead(
            list(codes.values()), head.rows(list(codes.values())), logit_cap=config.logit_cap
        )
        lens = LensReader(config, arrays["final_norm"], ops, head, tokenizer, jacobians)
        drafter = _load_draft(plan.draft, checkpoint, runner, ops, sampler, options)
        editor = Editor(packed.arrays["final_norm"][0], head, jacobians, ops)
    return LoadedModel(
        card,
        layout,
        packed,
        ops,
        runner,
        head,
        code_head,
        dense,
        lens,
        editor,
        vocabularies,
        drafter,
        reservation,
        tower,
    )


def _for_embedding(options: EngineOptions) -> EngineOptions:
    for name in ("draft_model", "decision_head", "lens"):
        if getattr(options, name):
            raise ModelError(f"An embedding model has no use for --{name.replace('_', '-')}. Leave it out.")
    return replace(options, introspection=False)


def _load_tower(
    tower: StoredTower | TextOnly, ops: Ops, options: EngineOptions
) -> tuple[TowerRunner | None, object]:
    """Also gives all that could make it see a picture otherwise."""
    if isinstance(tower, TextOnly):
        return None, None
    config, packed = tower.config, load_tower(tower, options.precision, physical_cores()[0].numa_node)
    runner = TowerRunner(config, VISIONS[config.kind], jax.device_put(packed.arrays), ops)
    return runner, (config, packed.digest, PIL.__version__)


def _vision_of(checkpoint: Checkpoint, tower: StoredTower | TextOnly) -> dict[str, Any]:
    """The fields of its card."""
    if isinstance(tower, StoredTower) and checkpoint.changes_tower:
        tower = TextOnly("its adapter changes the vision tower. Merge the two, and serve the result")
    return (
        {"tower": None, "no_images": tower.reason} if isinstance(tower, TextOnly) else {"tower": tower.config}
    )


def _fingerprint(shared: object, checkpoint: Checkpoint, updates_digest: str) -> str:
    own = updates_digest, checkpoint.tokenizer.digest, checkpoint.defaults, sorted(checkpoint.stop_tokens)
    return hashlib.sha256(repr((shared, own)).encode()).hexdigest()[:16]


def _on_device(updates: dict[str, Updates]) -> dict[str, Updates]:
    """They are copied, so each is let go as soon as it has been."""
    return {name: jax.device_put(updates.pop(name)) for name in list(updates)}


def _load_draft(
    draft: Checkpoint | NoDraft,
    target: Checkpoint,
    target_runner: ModelRunner,
    ops: Ops,
    sampler: Sampler,
    options: EngineOptions,
) -> DraftModel | Assistant | None:
    if isinstance(draft, NoDraft):
        if draft.warning:
            logger.warning(draft.warning)
        return None
    precision = draft_precision(draft)
    try:
        arrays = jax.device_put(load_weights(draft, precision, physical_cores()[0].numa_node).arrays)
    except ModelError as error:
        if options.draft_model:
            raise
        logger.warning(without_drafter(error).warning)
        return None
    head = Head(draft.architecture, arrays, ops, sampler, "screen" in arrays)
    # A step takes as long as reading the weights does, and a guess also costs the target a row. With drafts,
    # about two tokens come of each of the target's steps.
    own_bytes = plan_layout(draft, precision).step_bytes(draft.architecture.head)
    target_bytes = plan_layout(target, options.precision).step_bytes(target.architecture.head)
    cost = min(2 * (own_bytes / target_bytes + 0.03), 0.5)
    if draft.config.target_width:
        return Assistant(draft.architecture, arrays, ops, head, target_runner, cost)
    layout = draft_layout(draft.config, target.config, options)
    options = replace(options, max_batch=MOST_DRAFTED_SEQUENCES, introspection=False, lens=None)
    runner = ModelRunner(
        draft.architecture, arrays, ops, layout, options, _on_device(pack_adapters([draft]).updates)
    )
    vocab_size = min(draft.config.vocab_size, target.config.vocab_size)
    return DraftModel(runner, head, layout, options, vocab_size, cost)


def _start_kernels(options: EngineOptions) -> tuple[Ops, Sampler]:
    threads = options.threads or usable_cores()
    # Both settings are read when JAX first computes. If it already has, a step is only a little slower.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    os.environ.setdefault("PJRT_NPROC", str(threads if options.ops == "reference" else 1))
    if options.ops == "reference":
        return ReferenceOps(), reference.sample
    ops = NativeOps(kernels.select_variant())
    ops.set_threads(threads)
    return ops, partial(native.sample, ops.name)
