"""What a model will take in memory, and how large a cache and context fit beside it. Needs no JAX."""

import bisect
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gemma_engine.cache.layout import CacheLayout, layout_for
from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.layers import Axis
from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.loading.draft import NoDraft, draft_layout, draft_precision, find_draft, without_drafter
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.random_model import RANDOM_PREFIX
from gemma_engine.loading.formats.tower import TOWER_NAMES, StoredTower
from gemma_engine.loading.packing.layout import packed_bytes, plan_layout, plan_tower_layout
from gemma_engine.loading.packing.loras import lora_bytes
from gemma_engine.loading.towers import NoTower, Towers, audio_config, choose_towers, left_out, vision_config
from gemma_engine.models import FAMILIES, architecture_of
from gemma_engine.system.memory import GIB, available_memory
from gemma_engine.types import (
    MAX_GROUP_SIZE,
    USUAL_PREFIX_TOKENS,
    USUAL_STEP_TOKENS,
    AudioConfig,
    EngineOptions,
    ModelConfig,
    Sense,
    TowerConfig,
    WeightType,
)
from gemma_engine.types.audio import CLIP_TOKENS

PROCESS_BYTES = GIB // 2  # Python, JAX, Ray and a small tokenizer
MAPPED_PER_ROW = 1 << 19  # what the system maps, on average, around a row that is read from a file
MAPPED_ROWS = 64  # of those, that may wait to be given back
GRAMMAR_BYTES_PER_TOKEN = 400  # for each set of stop tokens
PROMPT_BYTES_PER_TOKEN = 44  # as a Python number in a tuple, and again in an array
LEAST_REQUESTS_BYTES = 64 << 20  # that routers may send a replica to hold: prompts, pictures, clips and files
MOST_REQUESTS_BYTES = 256 << 20
DECODING_BYTES = 320 << 20  # for a picture that comes as its file. A photo of 25 million pixels fits
TOKENS_PER_THREAD = 8  # in a step
EXPERTS_FACTOR = 4
LARGEST_STEP_TOKENS = 1024
SHORTEST_CONTEXT = 2048  # a context that has to shrink below this is an error instead
CACHE_SHARE = 0.9  # of the memory that the rest of a replica leaves; the remainder is for other programs


class Needs(NamedTuple):
    """The memory that must be available for a replica to have each of these."""

    shortest_context: int
    whole_context: int
    whole_batch: int


@dataclass(frozen=True)
class MemoryPlan:
    source: str
    step_tokens: int
    layout: CacheLayout
    weight_bytes: int
    cache_bytes: int
    total_bytes: int  # the expected peak of one replica, once its cache is full, spare pages aside
    precision: WeightType
    towers: Towers
    tower_bytes: Mapping[Sense, int]  # of the weights of those that it has
    draft: Checkpoint | NoDraft
    draft_bytes: int
    widened: Mapping[str, int]  # as in `PackedLayout`
    needs: Needs

    @property
    def context(self) -> int:
        return self.layout.context

    def spare_share(self, memory: int) -> float:
        """Of its spare pages, that a replica can have within so much memory in all."""
        room = CACHE_SHARE * (memory - self.total_bytes + self.cache_bytes) - self.cache_bytes
        return min(max(room / (self.layout.spare_bytes or 1), 0), 1)


def plan_memory(
    checkpoint: Checkpoint,
    options: EngineOptions,
    available_bytes: int | None = None,
    draft: Checkpoint | None = None,
    adapters: Collection[Checkpoint] = (),
) -> MemoryPlan:
    """A step is larger than usual if the threads want that, and if it costs no context."""
    _check_servable(checkpoint, options)
    available = available_memory() if available_bytes is None else available_bytes
    plan = _plan_what_fits(checkpoint, options, available, draft, adapters)
    wanted = options.step_tokens or step_tokens_for(checkpoint.config, options.threads or 1)
    if wanted == plan.step_tokens:
        return plan
    with suppress(ModelError):
        larger = _plan(
            checkpoint, options.replace(step_tokens=wanted), available, adapters, plan.towers, plan.draft
        )
        if larger.context == plan.context:
            return larger
    return plan


def step_tokens_for(config: ModelConfig, threads: int) -> int:
    """Enough that a step's arithmetic, which threads share, outlasts the reading of its weights."""
    has_experts = any(spec.experts for spec in config.distinct_specs)  # each of which meets few of the rows
    wanted = threads * TOKENS_PER_THREAD * (EXPERTS_FACTOR if has_experts else 1)
    return min(max(1, wanted // USUAL_STEP_TOKENS) * USUAL_STEP_TOKENS, LARGEST_STEP_TOKENS)


def _plan_what_fits(
    checkpoint: Checkpoint,
    options: EngineOptions,
    available: int,
    draft: Checkpoint | None,
    adapters: Collection[Checkpoint],
) -> MemoryPlan:
    """Of what nobody asked for, audio, a drafter and images are left out in turn, until the model fits."""
    towers = dict(choose_towers(checkpoint, options))
    chosen = draft or find_draft(checkpoint, options)
    while True:
        try:
            return _plan(checkpoint, options, available, adapters, towers, chosen)
        except ModelError as error:
            if audio_config(towers):
                towers["audio"] = _too_large("audio", error)
            elif not draft and isinstance(chosen, Checkpoint):
                chosen = without_drafter(error)
            elif vision_config(towers) and not options.mmproj:
                towers["images"] = _too_large("images", error)
            else:
                raise


def _too_large(sense: Sense, error: ModelError) -> NoTower:
    return left_out(sense, f"its {TOWER_NAMES[sense]} does not fit in memory", f"With {sense}: {error}")


def kept_soft_tokens(options: EngineOptions) -> int:
    return (options.prefix_cache_tokens or USUAL_PREFIX_TOKENS) // 8 if options.prefix_cache else 0


def requests_bytes(context: int, max_batch: int, has_tower: bool) -> int:
    """What a replica's requests may take, besides their pages."""
    of_text = max_batch * context * MAX_GROUP_SIZE * PROMPT_BYTES_PER_TOKEN
    return MOST_REQUESTS_BYTES if has_tower else min(max(LEAST_REQUESTS_BYTES, of_text), MOST_REQUESTS_BYTES)


def _plan(
    checkpoint: Checkpoint,
    options: EngineOptions,
    available: int,
    adapters: Collection[Checkpoint],
    towers: Towers,
    draft: Checkpoint | NoDraft,
) -> MemoryPlan:
    vision = vision_config(towers)
    config = vision.applied_to(checkpoint.config) if vision else checkpoint.config
    tower_bytes = {
        sense: plan_tower_layout(tower, options.precision).size
        for sense, tower in towers.items()
        if isinstance(tower, StoredTower)
    }
    weights = packed_bytes(checkpoint, options.precision) + sum(tower_bytes.values())
    weights += sum(map(lora_bytes, (checkpoint, *adapters)))
    draft_bytes = _draft_bytes(draft, checkpoint, options) if isinstance(draft, Checkpoint) else 0
    other_endings = {adapter.stop_tokens for adapter in adapters} - {checkpoint.stop_tokens}
    wanted = options.max_context or config.context
    fixed = (
        weights
        + draft_bytes
        + _span_bytes(config, towers, options)
        + _working_bytes(config, options)
        + _tokenizer_bytes(checkpoint)
        + requests_bytes(wanted, options.max_batch, bool(tower_bytes))
        + len(other_endings) * GRAMMAR_BYTES_PER_TOKEN * config.vocab_size
    )
    room = options.cache_bytes or int(CACHE_SHARE * (available - fixed))

    size = partial(_cache_bytes, config, options)
    shortest = options.max_context or min(wanted, PAGE_TOKENS if options.cache_bytes else SHORTEST_CONTEXT)
    cache = options.cache_bytes or size(shortest, 1)
    if fixed + cache > available or (size(shortest, 1) > room and not options.cache_bytes):
        raise ModelError(
            f"Too little memory: the model needs {(fixed + cache) / GIB:.1f} GiB "
            f"({weights / GIB:.1f} for weights and {cache / GIB:.1f} for the cache), "
            f"and {available / GIB:.1f} GiB are available. "
            "Choose a lower --precision, a shorter --max-context or a smaller model."
        )
    if size(shortest, 1) > room:
        raise ModelError(
            f"A cache of {room} bytes cannot hold one sequence of {shortest} tokens, which takes "
            f"{size(shortest, 1)}. Make the cache larger or --max-context shorter."
        )

    layout = _largest_layout(config, options, wanted, room)
    if options.memory_share and _keeps_prefixes(checkpoint, options):
        tokens = _fitting_tokens(layout, int(CACHE_SHARE * (min(options.memory_share, available) - fixed)))
        layout = layout.with_spare_room(min(tokens, options.prefix_cache_tokens or tokens))
    packed = plan_layout(checkpoint, options.precision)
    caches = size(shortest, 1), size(wanted, 1), size(wanted, options.max_batch)
    return MemoryPlan(
        source=checkpoint.source,
        step_tokens=options.step_size,
        layout=layout,
        weight_bytes=weights,
        cache_bytes=layout.size_in_bytes,
        total_bytes=fixed + layout.size_in_bytes,
        precision=packed.precision,
        towers=towers,
        tower_bytes=tower_bytes,
        draft=draft,
        draft_bytes=draft_bytes,
        widened=packed.widened,
        needs=Needs(*(fixed + (options.cache_bytes or int(each / CACHE_SHARE) + 2) for each in caches)),
    )


def _check_servable(checkpoint: Checkpoint, options: EngineOptions) -> None:
    """What no amount of memory would mend."""
    config = checkpoint.config
    if config.target_width:
        raise ModelError(
            f"{checkpoint.source} is an assistant, which can only draft for another model. "
            "Give it as --draft-model, and the model that it assists as --model."
        )
    if (wanted := options.max_context) and wanted > config.context:
        raise ModelError(f"--max-context is {wanted}, but this model's context is {config.context} tokens.")


def _cache_bytes(config: ModelConfig, options: EngineOptions, context: int, sequences: int) -> int:
    return layout_for(config, context, options.step_size, sequences).size_in_bytes


def _largest_layout(config: ModelConfig, options: EngineOptions, wanted: int, room: int) -> CacheLayout:
    """As much of the wanted context as fits in that room, and then as many sequences.

    What is left of a cache of a given size goes to long prompts, as spare pages would.
    """
    size = partial(_cache_bytes, config, options)
    context = bisect.bisect(range(1, wanted + 1), room, key=lambda tokens: size(tokens, 1))
    most = max(options.max_batch, MAX_GROUP_SIZE if options.cache_bytes else 1)
    sequences = bisect.bisect(range(1, most + 1), room, key=lambda count: size(context, count))
    layout = layout_for(config, context, options.step_size, sequences)
    return layout.with_room(_fitting_tokens(layout, room)) if options.cache_bytes else layout


def _fitting_tokens(layout: CacheLayout, room: int) -> int:
    """That can be added to it."""
    return bisect.bisect(range(1, room), room, key=lambda tokens: layout.with_room(tokens).size_in_bytes)


def _keeps_prefixes(checkpoint: Checkpoint, options: EngineOptions) -> bool:
    """The reference ops would fill spare pages at once, and an embedding model's texts seldom come again."""
    return options.prefix_cache and options.ops == "native" and not checkpoint.embedder


def _draft_bytes(draft: Checkpoint, target: Checkpoint, options: EngineOptions) -> int:
    cache = draft_layout(draft.config, target.config, options)
    return packed_bytes(draft, draft_precision(draft)) + lora_bytes(draft) + cache.size_in_bytes


def _working_bytes(config: ModelConfig, options: EngineOptions) -> int:
    """The process itself, a step's activations, and for each layer of a lens a matrix and its transpose."""
    specs = config.distinct_specs
    widest = max(each.ffn_width + (each.heads + each.kv_heads) * each.head_dim for each in specs)
    routed = max(
        each.experts.chosen * (2 * config.width + each.experts.width) if each.experts else 0 for each in specs
    )
    recurrent = max(2 * each.recurrence.channels if each.recurrence else 0 for each in specs)
    row = 4 * config.width + 2 * widest + routed + recurrent
    lens = 4 * len(config.layers) * config.width**2 if options.lens else 0
    mapped = MAPPED_PER_ROW if LAYER_TABLE in architecture_of(config).stacks else 0
    rows = options.step_size + config.longest_block
    return PROCESS_BYTES + 4 * row * rows + mapped * (rows + MAPPED_ROWS) + lens


def _span_bytes(config: ModelConfig, towers: Towers, options: EngineOptions) -> int:
    """What pictures and clips take on their way through the towers, and the soft tokens that are kept."""
    vision, audio = vision_config(towers), audio_config(towers)
    for_view = DECODING_BYTES + _view_bytes(vision) if vision else 0
    for_clip = _clip_bytes(audio) if audio else 0
    kept = 4 * config.width * kept_soft_tokens(options) if vision or audio else 0
    return for_view + for_clip + kept


def _view_bytes(tower: TowerConfig) -> int:
    """The largest view on its way through the tower."""
    heads = tower.heads * Axis.of(tower.head_dim).size
    patch = 3 * tower.patch**2 + 4 * tower.width + 12 * heads  # queries in float32, and two layers of cache
    return tower.most_tokens * (tower.cell**2 * patch + 3 * 4 * tower.output_width)


def _clip_bytes(tower: AudioConfig) -> int:
    """Likewise the longest clip. A layer's rows and their rounded copies are some thirty times its width."""
    return CLIP_TOKENS * 4 * (30 * tower.width + 3 * tower.output_width)


def _tokenizer_bytes(checkpoint: Checkpoint) -> int:
    if checkpoint.source.startswith(RANDOM_PREFIX):  # which reads bytes
        return 0
    return FAMILIES[checkpoint.config.family].tokenizer_bytes_per_token * checkpoint.config.vocab_size
