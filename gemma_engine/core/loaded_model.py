"""From a model's name to compiled programs."""

import os
from dataclasses import dataclass
from functools import partial

import jax
import llguidance

from gemma_engine import kernels
from gemma_engine.cache.layout import CacheLayout
from gemma_engine.core.card import ModelCard
from gemma_engine.core.describing import describe, shared_identity
from gemma_engine.core.opened_model import OpenedModel, open_for_serving
from gemma_engine.execution.head import Head
from gemma_engine.execution.programs import move_to_device
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.execution.tower_runner import TowerRunner
from gemma_engine.kernels.pool import arrange_threads
from gemma_engine.lens.editor import Editor
from gemma_engine.lens.jacobians import Jacobians
from gemma_engine.lens.reader import LensReader
from gemma_engine.loading import Weights, load_weights
from gemma_engine.loading.formats.tower import StoredTower
from gemma_engine.loading.packing.loras import pack_adapters
from gemma_engine.loading.packing.placement import Placement
from gemma_engine.loading.packing.weights import load_tower
from gemma_engine.models import VISIONS
from gemma_engine.ops import Ops
from gemma_engine.ops.native import NativeOps
from gemma_engine.ops.reference import ReferenceOps
from gemma_engine.readouts.codes import CodeHead
from gemma_engine.readouts.embedding import DenseLayer
from gemma_engine.sampling import Sampler, native, reference
from gemma_engine.sampling.constraint import grammar_vocabulary
from gemma_engine.speculation.assistant import Assistant
from gemma_engine.speculation.draft_model import DraftModel
from gemma_engine.speculation.loading import load_drafter
from gemma_engine.system.memory import Reservation, release_free_memory
from gemma_engine.system.topology import Topology, read_topology
from gemma_engine.types import BASE_MODEL, EngineOptions, Seat


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    card: ModelCard
    options: EngineOptions
    layout: CacheLayout
    reservation: Reservation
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
    tower: TowerRunner | None

    def adapter_number(self, name: str | None) -> int:
        return BASE_MODEL if name is None else BASE_MODEL + 1 + list(self.card.adapters).index(name)


def load_model(model: str, options: EngineOptions, topology: Topology | None = None) -> LoadedModel:
    topology = topology or read_topology()
    seats = topology.seats(options.threads or topology.usable_cores)
    ops, sampler = _start_kernels(options, seats)
    opened = open_for_serving(model, options.replace(threads=len(seats)))
    with jax.default_device(jax.devices("cpu")[0]):
        return _build(opened, ops, sampler, _placement(seats, options, ops))


def _build(opened: OpenedModel, ops: Ops, sampler: Sampler, placement: Placement) -> LoadedModel:
    checkpoint = opened.checkpoint
    config = checkpoint.config
    options = opened.options

    jacobians = Jacobians(opened.lens_file, config.width) if opened.lens_file else None
    loras, lora_digests = pack_adapters([checkpoint, *opened.adapters.values()])
    weights = load_weights(checkpoint, options.precision, placement)
    vocabularies = _grammar_vocabularies(opened)
    release_free_memory()
    tower, tower_weights = _load_tower(opened, ops, placement)

    arrays = jax.device_put(weights.arrays)  # aligned arrays are shared, not copied
    runner = ModelRunner(
        checkpoint.architecture,
        arrays,
        ops,
        opened.plan.layout,
        options,
        move_to_device(loras),
        tower.config if tower else None,
    )
    is_screened = options.screened_head and "screen" in arrays and options.ops == "native"
    head = Head(checkpoint.architecture, arrays, ops, sampler, is_screened)
    dense = [DenseLayer(layer, ops.precise) for layer in checkpoint.dense]
    codes = list(opened.codes.values())

    identity = shared_identity(
        opened,
        ops,
        weights,
        is_screened=is_screened,
        tower_weights=tower_weights,
        jacobians=jacobians,
        dense=dense,
    )
    return LoadedModel(
        card=describe(opened, ops, identity, lora_digests, options.step_size + runner.config.longest_block),
        options=options,
        layout=opened.plan.layout,
        reservation=opened.reservation,
        weights=weights,
        ops=ops,
        runner=runner,
        head=head,
        code_head=opened.decision_head or CodeHead(codes, head.rows(codes), logit_cap=config.logit_cap),
        dense=dense,
        lens=LensReader(config, arrays["final_norm"], ops.precise, head, checkpoint.tokenizer, jacobians),
        editor=Editor(weights.arrays["final_norm"][0], head, jacobians, ops.precise),
        grammar_vocabularies=vocabularies,
        draft=load_drafter(opened.plan.draft, checkpoint, runner, ops, sampler, options, placement),
        tower=tower,
    )


def _grammar_vocabularies(opened: OpenedModel) -> dict[frozenset[int], llguidance.LLTokenizer]:
    """Built now, since each holds the GIL for a second. A model with no stop token is refused grammars."""
    base = opened.checkpoint
    if base.embedder:
        return {}
    endings = {checkpoint.stop_tokens for checkpoint in (base, *opened.adapters.values())}
    return {each: grammar_vocabulary(base.tokenizer, base.config.vocab_size, each or {0}) for each in endings}


def _load_tower(
    opened: OpenedModel, ops: Ops, placement: Placement
) -> tuple[TowerRunner, Weights] | tuple[None, None]:
    if not isinstance(opened.tower, StoredTower):
        return None, None
    config = opened.tower.config
    weights = load_tower(opened.tower, opened.options.precision, placement)
    return TowerRunner(config, VISIONS[config.kind], jax.device_put(weights.arrays), ops), weights


def _placement(seats: list[Seat], options: EngineOptions, ops: Ops) -> Placement:
    nodes = tuple(dict.fromkeys(seat.node for seat in seats))
    return Placement(nodes, ops.name) if options.ops == "native" else Placement(nodes[:1])


def _start_kernels(options: EngineOptions, seats: list[Seat]) -> tuple[Ops, Sampler]:
    # Both settings are read when JAX first computes. If it already has, a step is only a little slower.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    os.environ.setdefault("PJRT_NPROC", str(len(seats) if options.ops == "reference" else 1))
    if options.ops == "reference":
        return ReferenceOps(), reference.sample
    ops = NativeOps(kernels.select_variant(), options.bf16_dots)
    arrange_threads(ops.name, seats)
    return ops, partial(native.sample, ops.name)
