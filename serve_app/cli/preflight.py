"""All that can be checked before Ray starts, when a failure is quick and its message is ours."""

import errno
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from deployments.router.listener import bind
from deployments.settings import Address, ModelSettings, Settings
from deployments.sizing import filling, pinned, plan_replica, with_memory_share
from gemma_engine.cache.store import Folder
from gemma_engine.cache.store.store import describe_fault
from gemma_engine.errors import ModelError, RequestError
from gemma_engine.kernels import select_variant
from gemma_engine.lens.file import open_lens
from gemma_engine.loading import Checkpoint, fetch, open_adapters, open_checkpoint
from gemma_engine.loading.choices import describe_choices, describe_prefixes
from gemma_engine.loading.draft import open_draft
from gemma_engine.loading.vision import usable_tower
from gemma_engine.readouts.codes import find_codes, read_trained_head
from gemma_engine.system.memory import available_memory
from gemma_engine.system.topology import read_topology
from gemma_engine.text import Message
from serve_app.api.keyless import HOW_TO_OPEN, is_loopback
from serve_app.api.keyring import Keyring
from serve_app.cli.console import UsageError, say

FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Task = Literal["chat/completions", "completions", "embeddings", "decisions"]  # the route that a model is for


class PreparedModel(NamedTuple):
    settings: ModelSettings  # for its replicas
    task: Task
    memory_bytes: int


def check_address(address: Address) -> None:
    try:
        bind(address).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(
                f"port {address.port} is in use: stop what is listening there, or choose another with --port"
            ) from None
        raise UsageError(
            f"cannot listen on {address.host} port {address.port}: {error.strerror}. Check --host and --port"
        ) from None


def check_keys(settings: Settings) -> bool:
    """Whether clients will need a key."""
    try:
        is_locked = Keyring(settings).is_locked
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not (is_locked or settings.no_auth) and settings.listen and not is_loopback(settings.listen.host):
        say(f"With no API key, the service answers only this machine. {HOW_TO_OPEN}.")
    return is_locked


def prepare_model(
    model: ModelSettings,
    may_fall_back: bool,
    others: Sequence[PreparedModel] = (),
    fills_machine: bool = False,
    taken_bytes: int = 0,
) -> PreparedModel:
    """Fetch and check a model, which must leave room for the `others`, and `taken_bytes` more."""
    taken_bytes += sum(other.memory_bytes for other in others)
    kernels = select_variant() if model.ops == "native" else "reference"
    say(f"Finding {model.model} ...")
    alone = model.model_copy(update={"adapters": {}, "draft_model": None, "mmproj": None})
    check = partial(plan_replica, alone, ram=available_memory() - taken_bytes)
    try:
        source = fetch(model.model, check)
    except ModelError as error:
        if not may_fall_back or model.adapters:
            raise
        say(f"{error}\nServing {FALLBACK_MODEL} instead, under its own name.")
        model = model.model_copy(update={"model": FALLBACK_MODEL, "name": None})
        source = fetch(model.model)
    checkpoint = open_checkpoint(source, check)
    task = _task(checkpoint)
    if head := model.decision_head or checkpoint.decision_head:
        read_trained_head(head, checkpoint.config, find_codes(checkpoint.tokenizer))
    if model.lens:
        open_lens(model.lens, checkpoint)
    if draft := open_draft(model.draft_model, checkpoint):
        model = model.model_copy(update={"draft_model": draft.source})
    adapters = {name: each.source for name, each in open_adapters(model.adapters, checkpoint).items()}
    model = model.model_copy(update={"adapters": adapters})
    if model.mmproj:
        model = model.model_copy(update={"mmproj": fetch(model.mmproj)})
    ram = available_memory() - taken_bytes
    topology = read_topology()
    if fills_machine:
        model = filling(model, checkpoint, ram, topology, len(others))
    model = with_memory_share(model, ram, topology.usable_cores)
    plan = plan_replica(model, checkpoint, ram)
    say(f"Model: {checkpoint.source}")
    for topic, line in describe_choices(replace(plan, tower=usable_tower(plan.tower, checkpoint))).items():
        say(f"{topic.capitalize()}: {line}")
    if fills_machine:
        flags = f"--replicas {model.replicas} --threads {model.threads} --step-tokens {plan.step_tokens}"
        say(f"Layout: {flags}, for {topology.describe()}.")
    say(
        f"Each replica: {plan.weight_bytes >> 20} MiB of weights, "
        f"up to {plan.cache_bytes >> 20} MiB of cache, a context of {plan.context} tokens, {kernels} kernels."
    )
    if model.prefix_cache and not (model.prefix_cache_tokens or checkpoint.embedder):
        say(f"Earlier prompts: {describe_prefixes(plan)}.")
    if model.prefix_store:
        say(_describe_store(model))
    settings = pinned(model.model_copy(update={"model": source, "name": model.served_name}), plan)
    return PreparedModel(settings, task, plan.total_bytes * model.replicas)


def _describe_store(model: ModelSettings) -> str:
    """A folder that cannot be used stops nothing, since it may be back by the time that it is needed."""
    folder = Folder.of(model)
    try:
        folder.create()
    except OSError as error:
        return describe_fault(folder, error.strerror or repr(error))
    limits = f"up to {model.prefix_store_bytes.human_readable()}, for {model.prefix_store_days:g} days"
    return f"Prefix store: {folder.path}, {limits}. Its files are as private as the prompts."


def _task(checkpoint: Checkpoint) -> Task:
    tokenizer = checkpoint.tokenizer
    if checkpoint.embedder:
        return "embeddings"
    if checkpoint.decision_head:
        return "decisions"
    try:
        tokenizer.encode_chat([Message("user", "Hi")])
    except RequestError:
        return "completions"
    return "chat/completions"
