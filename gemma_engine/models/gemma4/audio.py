"""Gemma 4's hearing. E2B and E4B have a conformer. The 12B has no layers: it projects the samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from gemma_engine.layers import (
    AudioContext,
    Axis,
    Lazy,
    Weight,
    add_residual,
    biased_linear,
    biased_weights,
    joined,
    linear,
    norm_weights,
    padded_weights,
    rms_norm,
)
from gemma_engine.models.common import UnsupportedError
from gemma_engine.models.common.config import check_depth
from gemma_engine.models.common.hearing import Hearing
from gemma_engine.models.common.tower_files import Shapes
from gemma_engine.models.gemma4.audio_names import CONFORMER_NAMES, PROJECTION_NAMES
from gemma_engine.models.gemma4.clamping import bound_weights, clamped_linear
from gemma_engine.models.gemma4.spectrogram import BANDS, HOP, count_frames, spectrogram
from gemma_engine.ops import Int
from gemma_engine.text.chat import SOFT_TOKENS
from gemma_engine.types import AudioConfig, ModelConfig
from gemma_engine.types.audio import SAMPLES_PER_TOKEN

if TYPE_CHECKING:
    from jax import Array

FRAMES_PER_TOKEN = SAMPLES_PER_TOKEN // HOP
CHANNELS = (128, 32)  # of the two convolutions that each halve time and frequency
WINDOW = 12  # the tokens that a query sees, itself included
TAPS = 5
SCORE_CAP = 50.0
FEED_FORWARD_SHARE = 0.5

# A GGUF states none of these, so no others are run.
_FIXED_SETTINGS = {
    "subsampling_conv_channels": list(CHANNELS),
    "attention_chunk_size": WINDOW,
    "attention_context_left": WINDOW + 1,
    "attention_context_right": 0,
    "attention_logit_cap": SCORE_CAP,
    "conv_kernel_size": TAPS,
    "residual_weight": FEED_FORWARD_SHARE,
    "hidden_act": "silu",
}
_FEED_FORWARDS = ("first_ffn", "second_ffn")
# The model card's words, on which it was tuned.
_HOW_TO_WRITE = (
    "Follow these specific instructions for formatting the answer:\n"
    "* Only output the transcription, with no newlines.\n"
    "* When transcribing numbers, write the digits, i.e. write 1.7 and not one point seven, "
    "and write 3 instead of three."
)


class _Gemma4Hearing(Hearing):
    marker = "<|audio|>"
    clip_text = f"<|audio>{SOFT_TOKENS}<audio|>"

    def transcription_request(self, language: str | None) -> str:
        into = f"{language} into {language} text" if language else "its original language"
        return f"Transcribe the following speech segment in {into}. {_HOW_TO_WRITE}"

    def outer_weights(self, config: AudioConfig) -> dict[str, Weight]:
        return {"projection": Weight({"projection": (config.output_width, config.final_width)})}


class Gemma4Conformer(_Gemma4Hearing):
    name = "gemma4a"
    hf_model_type = "gemma4"
    tensor_names = CONFORMER_NAMES
    hf_conversions: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {
        "query_scales": lambda stored: np.logaddexp(0, stored, dtype=np.float64)
    }

    def config_from_hf(self, settings: Mapping[str, Any], decoder: ModelConfig) -> AudioConfig:
        for key, fixed in _FIXED_SETTINGS.items():
            if settings.get(key, fixed) != fixed:
                raise UnsupportedError(f"{key} of {settings[key]!r} in its audio tower")
        config = AudioConfig(
            kind=self.name,
            num_layers=check_depth(settings.get("num_hidden_layers", 12)),
            width=settings.get("hidden_size", 1024),
            heads=settings.get("num_attention_heads", 8),
            final_width=settings.get("output_proj_dims", 1536),
            output_width=decoder.width,
            norm_eps=settings.get("rms_norm_eps", 1e-6),
            clamps=settings.get("use_clipped_linears", True),
        )
        if config.width % (16 * config.heads) or config.final_width % 32:
            raise UnsupportedError("an audio tower whose heads or output the kernels cannot take")
        return config

    def config_from_gguf(
        self, settings: Mapping[str, Any], shapes: Shapes, decoder: ModelConfig
    ) -> AudioConfig:
        """Early files state a wrong epsilon, so that is not read."""
        own = {
            "num_hidden_layers": settings["block_count"],
            "hidden_size": settings["embedding_length"],
            "num_attention_heads": settings["attention.head_count"],
            "output_proj_dims": shapes["a.pre_encode.out.weight"][0],
            "use_clipped_linears": "a.blk.0.attn_q.input_min" in shapes,
        }
        return self.config_from_hf(own, decoder)

    def outer_weights(self, config: AudioConfig) -> dict[str, Weight]:
        first, second = CHANNELS
        width = Axis.of(config.width)
        return (
            super().outer_weights(config)
            | padded_weights((Axis.of(first), Axis.of(3 * 3)), "first_subsampling")
            | norm_weights(first, "first_subsampling_norm")
            | padded_weights((Axis.of(second), Axis.of(3 * 3 * first)), "second_subsampling")
            | norm_weights(second, "second_subsampling_norm")
            | padded_weights((width, Axis.of(BANDS // 4 * second)), "input")
            | biased_weights((Axis.of(config.final_width), width), "output")
        )

    def layer_weights(self, config: AudioConfig) -> dict[str, Weight]:
        width = config.width
        of_attention = "query", "key", "value", "attention_out"
        of_convolution = "convolution_up", "convolution_gate", "convolution_out"
        clamped = dict.fromkeys((*of_attention, *of_convolution), (width, width))
        norms = ["attention_norm", "post_attention_norm", "convolution_norm", "convolved_norm", "layer_norm"]
        for name in _FEED_FORWARDS:
            clamped |= {f"{name}_up": (4 * width, width), f"{name}_down": (width, 4 * width)}
            norms += f"{name}_norm", f"post_{name}_norm"
        others = {
            "distance": (width, width),
            "query_scales": (width // config.heads,),
            "taps": (width, 1, TAPS),
        }
        weights = {name: Weight({name: shape}) for name, shape in (clamped | others).items()}
        return weights | norm_weights(width, *norms) | (bound_weights(clamped) if config.clamps else {})

    def count_tokens(self, num_samples: int) -> int:
        return max(0, -(-int(count_frames(num_samples)) // FRAMES_PER_TOKEN))

    def enter(self, ctx: AudioContext, samples: Array, first_token: Int, num_samples: Int) -> Lazy:
        x = spectrogram(ctx.ops, samples)[..., None]
        first, count = FRAMES_PER_TOKEN * (first_token - 1) + 1, count_frames(num_samples)
        for name in ("first_subsampling", "second_subsampling"):
            x = _subsample(ctx, x, first, count, name)
            first, count = (first + 1) // 2, (count + 1) // 2
        return linear(ctx, x.reshape(len(x), -1), "input")

    def forward(self, ctx: AudioContext, x: Array) -> Lazy:
        first, second = _FEED_FORWARDS
        stream = add_residual(ctx, x, _feed_forward(ctx, x, first))
        x = ctx.ops.evaluate(
            add_residual(ctx, stream, _attention(ctx, stream), "post_attention_norm"), ctx.rows
        )
        stream = add_residual(ctx, x, _convolution(ctx, x))
        return rms_norm(ctx, add_residual(ctx, stream, _feed_forward(ctx, stream, second)), "layer_norm")

    def project(self, ctx: AudioContext, x: Array) -> Lazy:
        return linear(ctx, rms_norm(ctx, biased_linear(ctx, x, "output")), "projection")


class Gemma4Projector(_Gemma4Hearing):
    name = "gemma4ua"
    hf_model_type = "gemma4_unified"
    tensor_names = PROJECTION_NAMES

    def config_from_hf(self, settings: Mapping[str, Any], decoder: ModelConfig) -> AudioConfig:
        if (width := settings.get("audio_embed_dim", SAMPLES_PER_TOKEN)) != SAMPLES_PER_TOKEN:
            raise UnsupportedError(f"audio tokens of {width} samples")
        return AudioConfig(self.name, 0, width, 0, width, decoder.width, settings.get("rms_norm_eps", 1e-6))

    def config_from_gguf(
        self, settings: Mapping[str, Any], shapes: Shapes, decoder: ModelConfig
    ) -> AudioConfig:
        return self.config_from_hf({"audio_embed_dim": shapes["mm.a.input_projection.weight"][1]}, decoder)

    def count_tokens(self, num_samples: int) -> int:
        return -(-num_samples // SAMPLES_PER_TOKEN)

    def enter(self, ctx: AudioContext, samples: Array, first_token: Int, num_samples: Int) -> Lazy:
        return samples[1:]

    def project(self, ctx: AudioContext, x: Array) -> Lazy:
        return linear(ctx, rms_norm(ctx, x), "projection")


def _subsample(ctx: AudioContext, x: Array, first: Int, count: Int, name: str) -> Array:
    """A 3 x 3 convolution with a stride of 2 over [time, frequency, channel], as a product with its patches.

    Its times start at `first`, and are padding outside the `count` that the clip has.
    """
    ops = ctx.ops
    arrays = x.__array_namespace__()
    times = first + arrays.arange(len(x))[:, None, None]
    x = arrays.pad(arrays.where((times >= 0) & (times < count), x, 0), ((0, 0), (1, 0), (0, 0)))
    steps, bands = (size // 2 for size in x.shape[:2])
    shifted = [x[time::2, band::2][:steps, :bands] for time, band in product(range(3), repeat=2)]
    patches = arrays.concat(shifted, axis=2).reshape(steps * bands, -1)
    patches = arrays.pad(patches, ((0, 0), (0, Axis.of(patches.shape[1]).size - patches.shape[1])))

    ctx = replace(ctx, rows=len(patches))
    gains = ctx.weights[f"{name}_norm"]
    normed = ops.layer_norm(
        linear(ctx, patches, name), gains, arrays.zeros_like(gains), 0, eps=ctx.config.norm_eps
    )
    return ops.evaluate(ops.activate(normed, "relu"), ctx.rows).reshape(steps, bands, -1)


def _feed_forward(ctx: AudioContext, x: Lazy, name: str) -> Lazy:
    hidden = ctx.ops.activate(clamped_linear(ctx, rms_norm(ctx, x, f"{name}_norm"), f"{name}_up"), "silu")
    update = rms_norm(ctx, clamped_linear(ctx, hidden, f"{name}_down"), f"post_{name}_norm")
    return ctx.ops.scale(update, FEED_FORWARD_SHARE)


def _attention(ctx: AudioContext, x: Lazy) -> Lazy:
    ops = ctx.ops
    heads = ctx.config.heads
    given = rms_norm(ctx, x, "attention_norm")
    queries, keys, values = (clamped_linear(ctx, given, name) for name in ("query", "key", "value"))

    scales = ctx.weights["query_scales"]
    queries = ops.multiply(queries, scales.__array_namespace__().tile(scales, heads), ctx.layer)
    queries = ops.scale(queries, scales.shape[1] ** -0.5 / math.log(2))
    keys = ops.scale(keys, math.log2(1 + math.e))
    qkv = ops.evaluate(joined(ctx, (queries, keys, values)), ctx.rows)
    attended = ops.attend_nearby(qkv, _distance_keys(ctx), ctx.rows, heads=heads, cap=SCORE_CAP)
    return clamped_linear(ctx, attended, "attention_out")


def _distance_keys(ctx: AudioContext) -> Array:
    """[WINDOW, width], from sines and then cosines with timescales of 1 to 10,000."""
    arrays = ctx.weights["query_scales"].__array_namespace__()
    half = ctx.config.width // 2
    frequencies = arrays.asarray(np.geomspace(1, 1e-4, half), np.float32)
    cosines_first = ctx.ops.rotations(arrays.arange(WINDOW), frequencies, WINDOW)
    return linear(replace(ctx, rows=WINDOW), arrays.roll(cosines_first, half, axis=1), "distance")


def _convolution(ctx: AudioContext, x: Lazy) -> Lazy:
    ops = ctx.ops
    given = rms_norm(ctx, x, "convolution_norm")
    gates, ups = (clamped_linear(ctx, given, name) for name in ("convolution_gate", "convolution_up"))
    gated = ops.evaluate(ops.gate(gates, ups, activation="sigmoid"), ctx.rows)
    convolved = ops.convolve(gated, ctx.weights["taps"][ctx.layer, :, 0].T, ctx.rows)
    return clamped_linear(
        ctx, ops.activate(rms_norm(ctx, convolved, "convolved_norm"), "silu"), "convolution_out"
    )


CONFORMER = Gemma4Conformer()
PROJECTOR = Gemma4Projector()
