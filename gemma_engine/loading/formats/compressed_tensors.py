"""W4A16 safetensors, as compressed-tensors writes them. They are Q4_0's numbers in another order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.loading.formats.tensors import RowReader, Tensor

_WEIGHTS_IN_WORD = 8


def check_quantisation(folder: Path, settings: Mapping[str, Any]) -> None:
    """`settings` is the `quantization_config` of its config.json."""
    if fault := _unsupported(settings):
        raise ModelError(
            f"{folder} holds quantised safetensors with {fault}, which is not supported. "
            "Use symmetric W4A16 in compressed-tensors, the unquantised model with --precision, or a GGUF."
        )


def _unsupported(settings: Mapping[str, Any]) -> str | None:
    if settings.get("quant_method") != "compressed-tensors":
        return f"the method {settings.get('quant_method', 'mlx')!r}"
    if settings.get("transform_config") or settings.get("kv_cache_scheme"):
        return "rotated weights or a quantised cache"
    for group in settings["config_groups"].values():
        weights = group["weights"]
        format = group.get("format") or settings["format"]
        faults = {
            f"the format {format!r}": format != "pack-quantized",
            f"{weights['num_bits']}-bit {weights['type']} weights": (weights["num_bits"], weights["type"])
            != (4, "int"),
            "zero points": not weights["symmetric"],
            "quantised activations": group.get("input_activations"),
            f"groups of {weights.get('group_size')}": max(0, weights.get("group_size") or 0) % BLOCK_COLUMNS,
        }
        if fault := next((fault for fault, is_present in faults.items() if is_present), None):
            return fault
    return None


def with_whole_matrices(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the parts of each quantised matrix as one tensor."""
    for name in [name.removesuffix("_packed") for name in stored if name.endswith(".weight_packed")]:
        stored.pop(f"{name}_shape", None)
        stored[name] = _as_q4_0(stored.pop(f"{name}_packed"), stored.pop(f"{name}_scale"))
    return stored


def _as_q4_0(packed: Tensor, scales: Tensor) -> Tensor:
    rows, words = packed.shape
    groups = scales.shape[-1]
    blocks, remainder = divmod(words * _WEIGHTS_IN_WORD, BLOCK_COLUMNS)
    if packed.type != "I32" or scales.shape[0] != rows or remainder or blocks % groups:
        raise ValueError(f"{packed.name} of shape {packed.shape} does not fit scales of shape {scales.shape}")

    def open_blocks() -> RowReader:
        read_packed = packed.open()

        def read(wanted: slice) -> np.ndarray:
            # Here a byte holds neighbouring columns. In Q4_0 it holds columns k and k + 16.
            pairs = read_packed(wanted).reshape(-1, blocks, BLOCK_COLUMNS // 2)
            halves = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:2], 2, -1)
            with np.errstate(over="ignore"):  # it is refused as not finite
                steps = np.repeat(scales.read(wanted), blocks // groups, axis=1).astype(np.float16)
            fields = steps[..., None].view(np.uint8), halves[:, :, 0] | halves[:, :, 1] << 4
            return np.concatenate(fields, axis=-1).reshape(len(pairs), -1)

        return read

    return Tensor(packed.name, (rows, blocks * BLOCK_COLUMNS), "Q4_0", open_blocks)
