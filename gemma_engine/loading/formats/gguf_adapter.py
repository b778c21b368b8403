"""LoRA adapters in GGUF files, as llama.cpp's convert_lora_to_gguf.py writes them."""

from dataclasses import replace
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint, stamps
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.loading.formats.gguf_model import in_halves
from gemma_engine.loading.formats.lora import Lora
from gemma_engine.loading.formats.lora_selection import select_loras


def open_gguf_adapter(path: Path, base: Checkpoint) -> Checkpoint:
    files = stamps([path])
    metadata, stored = read_gguf([path])
    if metadata.get("adapter.type") != "lora":
        raise ModelError(f"{path} is not a LoRA adapter. If it is a whole model, give it as --model.")
    if metadata["general.architecture"] != base.config.family:
        raise ModelError(
            f"{path} is an adapter for {metadata['general.architecture']}, but {base.source} is "
            f"{base.config.family}. Use the model that it was trained on."
        )
    if "adapter.alora.invocation_tokens" in metadata:
        raise ModelError(f"{path} is an activated LoRA, which is not supported.")
    alpha = metadata.get("adapter.lora.alpha")
    loras = {}
    for name in stored:
        matrix, _, half = name.rpartition(".")
        if half not in ("lora_a", "lora_b"):
            raise ModelError(f"{path} has its own {name}, which is not supported. Merge it into its base.")
        down = stored[f"{matrix}.lora_a"]
        loras[matrix] = Lora(down, stored[f"{matrix}.lora_b"], alpha / down.shape[0] if alpha else 1.0)
    selected = {
        place: replace(lora, up=in_halves(lora.up, base.config, *place))
        for place, lora in select_loras(path, base, loras, "gguf").items()
    }
    return replace(
        base,
        source=str(path),
        load_tokenizer=lambda: base.tokenizer,
        files={**base.files, **files},
        loras=selected,
    )
