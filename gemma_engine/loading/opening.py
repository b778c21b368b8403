"""Open a model together with those that it names: an adapter's base, and a base's adapters."""

from collections.abc import Mapping
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.detect import explaining_faults, open_adapter, open_model
from gemma_engine.loading.formats.hf_weights import SHARD_INDEX, SINGLE_FILE
from gemma_engine.loading.formats.peft_adapter import open_peft_model
from gemma_engine.loading.formats.peft_config import (
    PEFT_CONFIG,
    is_peft,
    read_peft_config,
    refuse_model_with_adapter,
)
from gemma_engine.loading.hubs.remote import Check
from gemma_engine.loading.hubs.sources import fetch


def open_checkpoint(source: str, check: Check | None = None) -> Checkpoint:
    """Read and check the headers of what `fetch` gave. No weights are read. An adapter's base is fetched."""
    with explaining_faults(source):
        folder = Path(source).absolute()
        if not is_peft(folder):
            return open_model(source)
        if any((folder / name).exists() for name in (SINGLE_FILE, SHARD_INDEX)):
            refuse_model_with_adapter(folder)
        return open_peft_model(folder, _find_base(folder, check))


def open_adapters(names: Mapping[str, str], base: Checkpoint) -> dict[str, Checkpoint]:
    return {name: open_adapter(fetch(str(place)), base) for name, place in names.items()}


def _find_base(adapter: Path, check: Check | None) -> Path:
    name = read_peft_config(adapter).base
    try:
        base = Path(fetch(name, check))
        if not (base / "config.json").is_file():
            raise ModelError("That is not a Hugging Face model.")
        is_embedder = open_model(str(base)).embedder is not None
    except ModelError as error:
        raise type(error)(
            f"{adapter} is an adapter for {name!r}. {error} To use another copy of the base, put it in "
            f"{PEFT_CONFIG} as base_model_name_or_path, or give it as --model with --adapter NAME={adapter}"
        ) from error
    if is_embedder:
        raise ModelError(
            f"{adapter} is an adapter for the embedder or reranker {name!r}, and cannot be served alone. "
            "Merge it into its base with PEFT's merge_and_unload, and serve the result."
        )
    return base
