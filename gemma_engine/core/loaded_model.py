"""From a model's name to compiled programs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax

from gemma_engine import kernels
from gemma_engine.cache.layout import CacheLayout
from gemma_engine.core.adapters import Adapters
from gemma_engine.core.card import ModelCard
from gemma_engine.core.describing import describe, shared_identity
from gemma_engine.core.opened_model import OpenedModel, open_for_serving
from gemma_engine.errors import ModelError
from gemma_engine.execution.head import Head
from gemma_engine.execution.runner import ModelRunner, Programs
from gemma_engine.execution.tower_runner import AudioRunner, TowerRunners, VisionRunner
from gemma_engine.kernels.pool import arrange_threads
from gemma_engine.lens.editor import Editor
from gemma_engine.lens.jacobians import Jacobians
from gemma_engine.lens.reader import LensReader
from gemma_engine.loading import Weights, load_weights, open_adapters
from gemma_engine.loading.formats.tower import StoredTower
from gemma_engine.loading.memory_plan import MemoryPlan
from gemma_engine.loading.packing.loras import lora_bytes
from gemma_engine.loading.packing.placement import Placement
from gemma_engine.loading.packing.weights import load_tower
from gemma_engine.loading.towers import audio_config, vision_config
from gemma_engine.models import HEARINGS, VISIONS
from gemma_engine.ops import Ops
from gemma_engine.ops.native import NativeOps
from gemma_engine.ops.reference import ReferenceOps
from gemma_engine.readouts.codes import CodeHead
from gemma_engine.readouts.embedding import DenseLayer
from gemma_engine.sampling import Sampler, native, reference
from gemma_engine.sampling.constraint import GrammarVocabularies
from gemma_engine.speculation.assistant import Assistant
from gemma_engine.speculation.draft_model import DraftModel
from gemma_engine.speculation.loading import load_drafter
from gemma_engine.system.memory import GIB, Reservation, available_memory, release_free_memory
from gemma_engine.system.topology import Topology, read_topology
from gemma_engine.types import EngineOptions, Seat, Sense


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    adapters: Adapters
    options: EngineOptions
    plan: MemoryPlan
    reservation: Reservation
    weights: Weights
    ops: Ops
    runner: ModelRunner
    head: Head
    code_head: CodeHead
    dense: list[DenseLayer]
    lens: LensReader | None  # an embedding model has neither
    editor: Editor | None
    grammar_vocabularies: GrammarVocabularies
    draft: DraftModel | Assistant | None
    towers: TowerRunners | None

    @property
    def card(self) -> ModelCard:
        return self.adapters.card

    @property
    def layout(self) -> CacheLayout:
        return self.plan.layout


class AdapterChange(NamedTuple):
    model: LoadedModel
    programs: Programs  # for its runner


def load_model(model: str, options: EngineOptions, topology: Topology | None = None) -> LoadedModel:
    topology = topology or read_topology()
    seats = topology.seats(options.threads or topology.usable_cores)
    ops, sampler = _start_kernels(options, seats)
    opened = open_for_serving(model, options.replace(threads=len(seats)))
    with jax.default_device(jax.devices("cpu")[0]):
        return _build(opened, ops, sampler, _placement(seats, options, ops))


def prepare_adapters(model: LoadedModel, places: Mapping[str, str]) -> AdapterChange:
    """For these in place of those that it has. One with the same name and place is not read again."""
    options = model.options.replace(adapters=places)
    kept = {name for name, _ in options.adapters.items() & model.options.adapters.items()}
    new_places = {name: place for name, place in options.adapters.items() if name not in kept}
    added = open_adapters(new_places, model.adapters.base)
    # Old and new are joined into one copy, which JAX copies again.
    held = sum(array.nbytes for loras in model.adapters.loras.values() for array in loras)
    needed = held + 2 * sum(map(lora_bytes, added.values()))
    if added and needed > available_memory():
        raise ModelError(f"Too little memory: changing the adapters takes {needed / GIB:.1f} GiB.")
    with jax.default_device(jax.devices("cpu")[0]):
        adapters = model.adapters.changed(kept, added)
        programs = model.runner.compile(adapters.loras)
    release_free_memory()
    return AdapterChange(replace(model, adapters=adapters, options=options), programs)


def _build(opened: OpenedModel, ops: Ops, sampler: Sampler, placement: Placement) -> LoadedModel:
    checkpoint = opened.checkpoint
    config = checkpoint.config
    options = opened.options

    jacobians = Jacobians(opened.lens_file, config.width) if opened.lens_file else None
    weights = load_weights(checkpoint, options.precision, placement)
    tower_weights = {
        sense: load_tower(tower, options.precision, placement)
        for sense, tower in opened.towers.items()
        if isinstance(tower, StoredTower)
    }
    vision = vision_config(opened.towers)
    arrays = jax.device_put(weights.arrays)  # aligned arrays are shared, not copied
    is_screened = options.screened_head and "screen" in arrays and options.ops == "native"
    dense = [DenseLayer(layer, ops.precise) for layer in checkpoint.dense]

    identity = shared_identity(
        opened,
        ops,
        weights,
        is_screened=is_screened,
        tower_weights=tower_weights,
        jacobians=jacobians,
        dense=dense,
    )
    longest_chunk = options.step_size + (vision.applied_to(config) if vision else config).longest_block
    card_of = partial(describe, replace(opened, adapters={}), ops, identity, longest_chunk)
    adapters = Adapters.of(checkpoint, card_of, opened.adapters)
    release_free_memory()

    runner = ModelRunner(
        checkpoint.architecture,
        arrays,
        ops,
        opened.plan.layout,
        options,
        adapters.loras,
        vision,
        hears="audio" in tower_weights,
    )
    head = Head(checkpoint.architecture, arrays, ops, sampler, is_screened)
    codes = list(opened.codes.values())
    lens = editor = None
    if not checkpoint.embedder:
        lens = LensReader(config, arrays["final_norm"], ops.precise, head, checkpoint.tokenizer, jacobians)
        editor = Editor(weights.arrays["final_norm"][0], head, jacobians, ops.precise)
    return LoadedModel(
        adapters=adapters,
        options=options,
        plan=opened.plan,
        reservation=opened.reservation,
        weights=weights,
        ops=ops,
        runner=runner,
        head=head,
        code_head=opened.decision_head or CodeHead(codes, head.rows(codes), logit_cap=config.logit_cap),
        dense=dense,
        lens=lens,
        editor=editor,
        grammar_vocabularies=GrammarVocabularies(checkpoint.tokenizer, config.vocab_size),
        draft=load_drafter(opened.plan.draft, checkpoint, runner, ops, sampler, options, placement),
        towers=_compile_towers(opened, tower_weights, ops) if tower_weights else None,
    )


def _compile_towers(opened: OpenedModel, weights: Mapping[Sense, Weights], ops: Ops) -> TowerRunners:
    arrays = {sense: jax.device_put(each.arrays) for sense, each in weights.items()}
    vision, audio = vision_config(opened.towers), audio_config(opened.towers)
    return TowerRunners(
        opened.checkpoint.config.width,
        VisionRunner(vision, VISIONS[vision.kind], arrays["images"], ops) if vision else None,
        AudioRunner(audio, HEARINGS[audio.kind], arrays["audio"], ops) if audio else None,
    )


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
