"""An adapter's adapter_config.json, by the conventions of PEFT."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.hf_config import Settings, read_json

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"

# Settings that make an update other than `scale * up @ down`.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias",
    "fan_in_fan_out": "transposed matrices",
    "layer_replication": "repeated layers",
    "target_parameters": "LoRA on experts or other bare parameters",
}
# The others, such as PiSSA, train against a changed base, which they do not save.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class PeftConfig:
    settings: Settings

    @property
    def base(self) -> str:
        """QLoRA trains on a 4-bit copy, which Unsloth names after the model itself."""
        name = self.settings.get("base_model_name_or_path") or ""
        return re.sub(r"(-unsloth)?-bnb-4bit$", "", name)

    def scale(self, module: str, rank: int) -> float:
        """`module` is its whole path in the base."""
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module))
        alpha = next(own, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def trained_tokens(self, module: str) -> list[int]:
        """A head that is not named has them because it is tied to the embedding."""
        tokens = self.settings["trainable_token_indices"]
        if isinstance(tokens, list):
            return tokens
        return next(
            (own for name, own in tokens.items() if module.endswith(name)), next(iter(tokens.values()))
        )


def is_peft(folder: Path) -> bool:
    return (folder / PEFT_CONFIG).is_file()


def read_peft_config(folder: Path) -> PeftConfig:
    settings = read_json(folder / PEFT_CONFIG)
    kind = settings.get("peft_type")
    start = settings.get("init_lora_weights", True)
    task = settings.get("task_type") or "CAUSAL_LM"
    faults = {
        f"{kind} in place of LoRA": kind != "LORA",
        **{f"{name} ({key})": settings.get(key) for key, name in _VARIANTS.items()},
        "trained biases (bias)": settings.get("bias", "none") != "none",
        f"a start that changes the base (init_lora_weights: {start})": start not in _PLAIN_STARTS,
        f"the task {task}": task != "CAUSAL_LM",
    }
    if fault := next((fault for fault, is_present in faults.items() if is_present), None):
        raise ModelError(
            f"{folder} uses {fault}, which is not supported. "
            "Merge it into its base with PEFT's merge_and_unload, and serve the result."
        )
    return PeftConfig(settings)


def refuse_model_with_adapter(place: Path | str) -> NoReturn:
    raise ModelError(
        f"{place} holds both a whole model and an adapter, which may or may not be merged into it. "
        f"To serve the whole model as it is, give a folder of its files without {PEFT_CONFIG} "
        "(from Hugging Face: `hf download OWNER/NAME --exclude 'adapter_*' --local-dir FOLDER`). "
        f"To apply the adapter, give its base as --model, with --adapter NAME={place}"
    )
