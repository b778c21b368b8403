"""The `Sampler` as one call to the kernels, which share a step's rows among their threads."""

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int32, c_void_p

import numpy as np

from gemma_engine import kernels
from gemma_engine.sampling.draw import Draw
from gemma_engine.sampling.scores import Scores


class _Row(ctypes.Structure):
    """kernels/sampling.h explains the fields."""

    _fields_ = (
        ("logits", c_void_p), ("tokens", c_void_p), ("count", c_int32),
        ("alternatives", c_int32), ("best", c_void_p), ("log_total", c_double),
        ("biases", c_int32), ("bias_tokens", c_void_p), ("bias_amounts", c_void_p),
        ("history", c_void_p), ("prompt_length", c_int32), ("history_length", c_int32),
        ("repetition", c_float), ("presence", c_float), ("frequency", c_float), ("allowed", c_void_p),
        ("chance", c_double), ("temperature", c_double), ("top_p", c_double), ("min_p", c_double),
        ("top_k", c_int32), ("token", c_int32), ("probability", c_float),
    )  # fmt: skip


def sample(variant: str, rows: Sequence[Scores], draws: Sequence[Draw]) -> list[Scores]:
    """The tokens of a draw's bias and history must lie in the vocabulary, as `check_request` makes sure."""
    table = (_Row * len(rows))()
    best = [_fill(*entry) for entry in zip(table, rows, draws, strict=True)]
    kernels.load_library(variant).gemma_sample(table, len(rows))
    return [
        Scores(
            scores.logits,
            scores.tokens,
            scores.hidden,
            row.token >= 0,
            row.token,
            row.probability,
            row.log_total,
            own,
        )
        for row, scores, own in zip(table, rows, best, strict=True)
    ]


def _fill(row: _Row, scores: Scores, draw: Draw) -> "array[int]":
    """Gives the place for the row's alternatives."""
    row.logits = _address(scores.logits, np.float32)
    row.count = len(scores.logits)
    if scores.tokens is not None:
        row.tokens = _address(scores.tokens, np.int32)
    best = array("i", [0]) * min(draw.alternatives or 0, row.count)
    row.alternatives = -1 if draw.alternatives is None else len(best)
    row.best = best.buffer_info()[0]
    row.chance = draw.chance if draw.sampling else -1
    if sampling := draw.sampling:
        row.temperature = sampling.temperature
        row.top_p = sampling.top_p
        row.min_p = sampling.min_p
        row.top_k = min(sampling.top_k, row.count)
    if draw.bias:
        row.bias_tokens, row.biases = draw.bias[0].buffer_info()
        row.bias_amounts, _ = draw.bias[1].buffer_info()
    if (penalties := draw.penalties) and draw.history:
        row.history, row.history_length = draw.history.buffer_info()
        row.prompt_length = draw.prompt_length
        row.repetition = penalties.repetition
        row.presence = penalties.presence
        row.frequency = penalties.frequency
    if draw.allowed is not None and scores.tokens is None:
        assert 16 * len(draw.allowed) >= row.count
        row.allowed = _address(draw.allowed, np.uint16)
    return best


def _address(values: np.ndarray, dtype: type) -> int:
    assert values.dtype == dtype and values.flags.c_contiguous
    return values.ctypes.data
