"""The codes that stand for a question's options, and the weights that score them. Needs no JAX."""

import json
import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from string import ascii_uppercase

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from gemma_engine.errors import ModelError, RequestError
from gemma_engine.loading.formats.decision_model import DECISION_CONFIG, READOUT, TWO_WAY
from gemma_engine.text import Message, Tokenizer, without_thinking
from gemma_engine.text.chat import FIXED_DATE
from gemma_engine.types import ModelConfig

MOST_CODES = 255
TRAINED_FORMAT = "d3-code-readout-v1"


@dataclass(frozen=True)
class CodeHead:
    tokens: list[int]
    weights: np.ndarray  # float32 [codes, width]
    temperature: float = 1.0
    max_length: int | None = None  # of the prompts that it was trained on
    logit_cap: float | None = None


def find_codes(tokenizer: Tokenizer) -> dict[str, int]:
    """Those of A to Z and AA to ZZ that start a reply with one token of their own."""
    chat = [Message("user", "?")]
    try:
        opening = tokenizer.encode_chat(chat, without_thinking(FIXED_DATE))
    except RequestError:
        return {}
    codes: dict[str, int] = {}
    for code in [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]:
        *before, token = tokenizer.encode_chat(chat, without_thinking(FIXED_DATE), Message("assistant", code))
        if tuple(before) == opening and token not in codes.values():
            codes[code] = token
        if len(codes) == MOST_CODES:
            break
    return codes


def read_trained_head(folder: str, config: ModelConfig, codes: dict[str, int]) -> CodeHead:
    path = Path(folder).expanduser()
    try:
        settings = json.loads((path / DECISION_CONFIG).read_bytes())
        weights = load_file(path / READOUT)["weight"]
        temperature = float(settings["temperature"])
        max_length = settings["max_length"] and int(settings["max_length"])
        mode = TWO_WAY if config.longest_block else "causal"
        faults = {
            f"its format_id is not {TRAINED_FORMAT}": settings["format_id"] != TRAINED_FORMAT,
            f"its attention_mode is not {mode}": settings["attention_mode"] != mode,
            "its pooling is not of the last token": "last" not in settings["pooling"],
            "its codes or token_ids are not this tokenizer's": (settings["codes"], settings["token_ids"])
            != (list(codes), list(codes.values())),
            f"its weight is {weights.shape}, not {len(codes), config.width}": weights.shape
            != (len(codes), config.width),
            "its weights are not finite": not np.isfinite(weights).all(),
            "its temperature is not above 0": not 0 < temperature < math.inf,
        }
    except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise ModelError(
            f"Cannot read the decision head in {folder} ({type(error).__name__}: {error}). "
            "It needs decision_config.json and readout.safetensors."
        ) from None
    if found := [fault for fault, is_present in faults.items() if is_present]:
        raise ModelError(f"The decision head in {folder} does not fit this model: {'; '.join(found)}.")
    return CodeHead(list(codes.values()), weights.astype(np.float32), temperature, max_length)
