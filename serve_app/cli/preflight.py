"""All that can be checked before a replica starts, when a failure is quick and its message is ours."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from deployments.division import Planned, Shape, divide_memory, fill_cores
from deployments.router.listener import holding
from deployments.settings import Address, ModelSettings, Settings
from deployments.sizing import pinned, plan_replica
from gemma_engine.cache.store import Folder
from gemma_engine.cache.store.store import describe_fault
from gemma_engine.errors import ModelError, RequestError
from gemma_engine.kernels import select_variant
from gemma_engine.lens.file import open_lens
from gemma_engine.loading import Checkpoint, fetch, fetch_for, open_adapters, open_checkpoint
from gemma_engine.loading.choices import describe_choices, describe_prefixes
from gemma_engine.loading.draft import open_draft
from gemma_engine.loading.memory_plan import MemoryPlan
from gemma_engine.loading.packing.loras import pack_adapter
from gemma_engine.loading.towers import usable_towers
from gemma_engine.readouts.codes import find_codes, read_trained_head
from gemma_engine.system.topology import Topology, read_topology
from gemma_engine.text import Message
from serve_app.api.keyless import HOW_TO_OPEN, is_loopback
from serve_app.api.keyring import Keyring
from serve_app.cli.console import UsageError, say

FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# What a model is for.
Route = Literal["chat/completions", "completions", "embeddings", "rerank", "decisions"]


class FoundModel(NamedTuple):
    shape: Shape  # with the places of its files on this machine
    route: Route


@contextmanager
def holding_address(address: Address) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(holding(address))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                remedy = "stop what is listening there, or choose another with --port"
                raise UsageError(f"port {address.port} is in use: {remedy}") from None
            where = f"{address.host} port {address.port}"
            raise UsageError(f"cannot listen on {where}: {error.strerror}. Check --host and --port") from None
        yield


def check_keys(settings: Settings) -> bool:
    """Whether clients will need a key."""
    try:
        is_locked = Keyring(settings).is_locked
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not (is_locked or settings.no_auth) and settings.listen and not is_loopback(settings.listen.host):
        say(f"With no API key, the service answers only this machine. {HOW_TO_OPEN}.")
    return is_locked


def find_model(model: ModelSettings, ram: int, may_fall_back: bool = False) -> FoundModel:
    """Fetch it and all that goes with it, and check them. One that cannot fit in `ram` is not downloaded."""
    _kernels(model)
    say(f"Finding {model.model} ...")
    alone = model.model_copy(update={"adapters": {}, "draft_model": None, "mmproj": None})
    check = partial(plan_replica, alone, ram=ram)
    try:
        source = fetch_for(model.model, model.engine_options, check)
    except ModelError as error:
        if not may_fall_back or model.adapters:
            raise
        say(f"{error}\nServing {FALLBACK_MODEL} instead, under its own name.")
        model = model.model_copy(update={"model": FALLBACK_MODEL, "name": None})
        source = fetch_for(model.model, model.engine_options)
    checkpoint = open_checkpoint(source, check)
    route = _route(checkpoint)
    if head := model.decision_head or checkpoint.decision_head:
        read_trained_head(head, checkpoint.config, find_codes(checkpoint.tokenizer))
    if model.lens:
        open_lens(model.lens, checkpoint)
    draft = open_draft(model.draft_model, checkpoint)
    places = {
        "model": source,
        "name": model.served_name,
        "draft_model": draft and draft.source,
        "mmproj": model.mmproj and fetch(model.mmproj),
        "adapters": find_adapters(model, checkpoint),
    }
    return FoundModel(Shape(model.model_copy(update=places), checkpoint), route)


def find_adapters(model: ModelSettings, base: Checkpoint) -> dict[str, str]:
    adapters = open_adapters(model.adapters, base)
    if model.on_demand:  # no replica may read them until it is too late to refuse them
        for adapter in adapters.values():
            pack_adapter(adapter)
    return {name: adapter.source for name, adapter in adapters.items()}


def plan_models(
    shapes: Sequence[Shape], ram: int, fills_machine: bool = False, kept: Sequence[Planned] = ()
) -> list[Planned]:
    """The new, and then the `kept`. Each must have its `threads`, unless they fill the machine."""
    topology = read_topology()
    if fills_machine:
        shapes = fill_cores(shapes, ram, topology)
    plans = divide_memory(shapes, ram, topology.usable_cores, kept)
    for (model, plan), shape in zip(plans, shapes, strict=False):
        _describe(model, plan, shape.checkpoint, topology if fills_machine else None)
    return [Planned(pinned(model, plan), plan) for model, plan in plans[: len(shapes)]] + plans[len(shapes) :]


def _kernels(model: ModelSettings) -> str:
    return select_variant() if model.ops == "native" else "reference"


def _describe(
    model: ModelSettings, plan: MemoryPlan, checkpoint: Checkpoint, filled: Topology | None
) -> None:
    say(f"Model: {checkpoint.source}" + (", on demand" if model.on_demand else ""))
    for topic, line in describe_choices(replace(plan, towers=usable_towers(plan.towers, checkpoint))).items():
        say(f"{topic.capitalize()}: {line}")
    if filled:
        flags = f"--replicas {model.replicas} --threads {model.threads} --step-tokens {plan.step_tokens}"
        say(f"Layout: {flags}, for {filled.describe()}.")
    say(
        f"Each replica: {plan.weight_bytes >> 20} MiB of weights, "
        f"up to {plan.cache_bytes >> 20} MiB of cache, a context of {plan.context} tokens, "
        f"{_kernels(model)} kernels."
    )
    if model.prefix_cache and not (model.prefix_cache_tokens or checkpoint.embedder):
        say(f"Earlier prompts: {describe_prefixes(plan)}.")
    if model.prefix_store:
        say(_describe_store(model))


def _describe_store(model: ModelSettings) -> str:
    """A folder that cannot be used stops nothing, since it may be back by the time that it is needed."""
    folder = Folder.of(model)
    try:
        folder.create()
    except OSError as error:
        return describe_fault(folder, error.strerror or repr(error))
    limits = f"up to {model.prefix_store_bytes.human_readable()}, for {model.prefix_store_days:g} days"
    return f"Prefix store: {folder.path}, {limits}. Its files are as private as the prompts."


def _route(checkpoint: Checkpoint) -> Route:
    tokenizer = checkpoint.tokenizer
    if checkpoint.embedder:
        return "rerank" if checkpoint.embedder.pairing else "embeddings"
    if checkpoint.decision_head:
        return "decisions"
    try:
        tokenizer.encode_chat([Message("user", "Hi")])
    except RequestError:
        return "completions"
    return "chat/completions"
