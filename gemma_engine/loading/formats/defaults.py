"""What a model's files say of how it should be run. Each format has its own names for the same settings."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gemma_engine.types import Defaults, Penalties

_USUAL_WINDOW = 64  # of llama.cpp's and Ollama's penalties


def from_generation_config(defaults: Defaults, config: Mapping[str, Any]) -> Defaults:
    """Its `max_new_tokens` is left out: it is often the length of a trainer's test, and would cut replies."""
    sampling = _given(config, temperature="temperature", top_k="top_k", top_p="top_p", min_p="min_p")
    if config.get("do_sample") is False:
        sampling["temperature"] = 0.0
    penalties = replace(defaults.penalties, **_given(config, repetition="repetition_penalty"))
    stop = config.get("stop_strings") or defaults.stop
    stop = (stop,) if isinstance(stop, str) else tuple(stop)
    return replace(_with_sampling(defaults, sampling), penalties=penalties, stop=stop)


def from_gguf(defaults: Defaults, metadata: Mapping[str, Any]) -> Defaults:
    own = {key.removeprefix("general.sampling."): value for key, value in metadata.items()}
    sampling = _given(own, temperature="temp", top_k="top_k", top_p="top_p", min_p="min_p")
    penalties = _given(own, repetition="penalty_repeat", window="penalty_last_n")
    return _with_recent_penalties(_with_sampling(defaults, sampling), penalties)


def from_modelfile(defaults: Defaults, parameters: Mapping[str, Any]) -> Defaults:
    sampling = _given(parameters, temperature="temperature", top_k="top_k", top_p="top_p", min_p="min_p")
    penalties = _given(
        parameters,
        repetition="repeat_penalty",
        presence="presence_penalty",
        frequency="frequency_penalty",
        window="repeat_last_n",
    )
    max_tokens = parameters.get("num_predict", -1)
    seed = parameters.get("seed", -1)
    return replace(
        _with_recent_penalties(_with_sampling(defaults, sampling), penalties),
        max_tokens=int(max_tokens) if max_tokens > 0 else None,
        seed=int(seed) if seed >= 0 else None,
    )


def _given(settings: Mapping[str, Any], **their_names: str) -> dict[str, Any]:
    """Those that are set, by our names."""
    return {
        ours: settings[theirs] for ours, theirs in their_names.items() if settings.get(theirs) is not None
    }


def _with_sampling(defaults: Defaults, given: dict[str, Any]) -> Defaults:
    top_k = max(0, int(given.get("top_k", defaults.sampling.top_k)))
    return replace(defaults, sampling=replace(defaults.sampling, **given | {"top_k": top_k}))


def _with_recent_penalties(defaults: Defaults, given: dict[str, Any]) -> Defaults:
    """These count only the last tokens. A window of 0 switches them off, and one of -1 has no end."""
    window = int(given.get("window", defaults.penalties.window or _USUAL_WINDOW))
    penalties = replace(defaults.penalties, **given | {"window": sys.maxsize if window < 0 else window})
    return replace(defaults, penalties=penalties if window and penalties.is_on else Penalties())
