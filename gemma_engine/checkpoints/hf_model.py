"""Models in Hugging Face folders: config.json beside one or more safetensors files."""

import json
from pathlib import Path

from gemma_engine.checkpoints.checkpoint import Checkpoint, select_tensors, stamps
from gemma_engine.checkpoints.hf_config import read_config, read_json, read_sampling, read_stop_tokens
from gemma_engine.checkpoints.tensors import FLOAT_TYPES, Tensor, file_tensor, require_bytes, wrong_contents
from gemma_engine.errors import ModelError
from gemma_engine.text import tokenizer_from_folder

SINGLE_FILE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"

_NAMES = {
    "embedding": "embed_tokens.weight",
    "head": "lm_head.weight",
    "final_norm": "norm.weight",
    "query": "layers.{}.self_attn.q_proj.weight",
    "key": "layers.{}.self_attn.k_proj.weight",
    "value": "layers.{}.self_attn.v_proj.weight",
    "attention_out": "layers.{}.self_attn.o_proj.weight",
    "gate": "layers.{}.mlp.gate_proj.weight",
    "up": "layers.{}.mlp.up_proj.weight",
    "down": "layers.{}.mlp.down_proj.weight",
    "attention_norm": "layers.{}.input_layernorm.weight",
    "ffn_norm": "layers.{}.post_attention_layernorm.weight",
    "query_norm": "layers.{}.self_attn.q_norm.weight",
    "key_norm": "layers.{}.self_attn.k_norm.weight",
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_norm": "layers.{}.post_attention_layernorm.weight",  # Llama's name for its ffn_norm
    "ffn_norm": "layers.{}.pre_feedforward_layernorm.weight",
    "post_ffn_norm": "layers.{}.post_feedforward_layernorm.weight",
}
_WRAPPERS = {"model", "language_model"}
_SKIPPED = {"vision_tower", "multi_modal_projector", "rotary_emb"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def open_hf(folder: Path) -> Checkpoint:
    config = read_config(folder)
    paths = [folder / name for name in weight_files(folder)]
    files = stamps(paths)
    stored = {name: tensor for path in paths for name, tensor in _read_safetensors(path).items()}
    if config.tied_head:
        stored.pop(_NAMES["head"], None)
    is_gemma = config.family == "gemma3"
    return Checkpoint(
        source=str(folder),
        config=config,
        sampling=read_sampling(folder, config),
        stop_tokens=read_stop_tokens(folder, config),
        load_tokenizer=lambda: tokenizer_from_folder(folder, config.family),
        tensors=select_tensors(folder, config, stored, _GEMMA_NAMES if is_gemma else _NAMES),
        gain_offset=1.0 if is_gemma else 0.0,
        files=files,
    )


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if not (folder / SHARD_INDEX).exists():
        raise ModelError(
            f"{folder} has neither {SINGLE_FILE} nor {SHARD_INDEX}. "
            "Download the weights, or save them as safetensors if they are in another form."
        )
    shards = sorted(set(read_json(folder / SHARD_INDEX)["weight_map"].values()))
    if any(Path(shard).name != shard for shard in shards):
        raise ModelError(f"{folder / SHARD_INDEX} names files outside its folder. Save the model again.")
    return shards


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    """The text model's tensors, named without their wrappers.

    The safetensors package would map the whole file, and count every page read against our memory.
    """
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES or not file.peek().startswith(b"{"):
            raise wrong_contents(path, "a safetensors file")
        require_bytes(path, 8 + header_bytes)
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        parts = name.split(".")
        if _SKIPPED.intersection(parts):
            continue
        if entry["dtype"] not in FLOAT_TYPES:
            raise ModelError(
                f"{path}: {name} is stored as {entry['dtype']}. Use BF16, F16 or F32, or a GGUF file."
            )
        offset = 8 + header_bytes + entry["data_offsets"][0]
        short_name = ".".join(part for part in parts if part not in _WRAPPERS)
        tensors[short_name] = file_tensor(name, tuple(entry["shape"]), entry["dtype"], path, offset)
    return tensors
