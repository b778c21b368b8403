"""The same tokens through the served path and the oracle, so that the first stage to differ names the fault.

Each layer gets the oracle's input, which tells a broken layer from drift. Models differ a hundredfold in how
much a rounding error grows, so no limit is fixed: each is a multiple of what rounding costs the oracle.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from gemma_engine.core.loaded_model import LoadedModel, load_model
from gemma_engine.diagnosis.matrices import Matrices, packed_matrices, stored_matrices, unrounded
from gemma_engine.diagnosis.oracle import Oracle, Trace
from gemma_engine.diagnosis.served import OPTIONS, Harness, layer_runner
from gemma_engine.errors import ModelError, RequestError
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.kernels.layout import BLOCK_COLUMNS, INT8_COLUMNS
from gemma_engine.layers.architecture import TABLES
from gemma_engine.loading import fetch_for, open_checkpoint
from gemma_engine.sampling.reference import log_total
from gemma_engine.text import Message, Tokenizer, without_thinking
from gemma_engine.text.chat import FIXED_DATE
from gemma_engine.types import EngineOptions, ModelConfig

STAGES = (
    "weights",
    "prefill",
    "chunked prefill",
    "cached decode",
    "in a batch",
    "prefix hit",
    "past the window",
    "logits",
)
# In tokens.
SHORT = 128
PAST_WINDOW = 64
MOST_LOGITS = 256
PASSAGE = 64
TRAINED_COPIES = 0.8

# As a share of its block's largest weight. Q4_0 has no +8, so it can miss by a whole step.
WORST_WEIGHT = {"bf16": 0.005, "q8": 0.006, "int8": 0.04, "q4": 0.14}
WORST_KEPT_WEIGHT = 1e-6  # the other types are only ever copied
# Two right paths that round apart differ by about as much as each does from one that does not round.
UPDATE_MARGIN = 3
DIVERGENCE_MARGIN = 5
# What the order of float32 sums may add.
FLOAT_UPDATE = 2e-4
FLOAT_DIVERGENCE = 1e-5


@dataclass(frozen=True)
class Finding:
    stage: str
    layer: int | None  # None for the embedding and the head
    error: float  # the worst weight or update, or the mean KL divergence
    is_off: bool
    limit: float | None = None  # of the error, where it was measured
    mean_cosine: float | None = None
    worst_cosine: float | None = None
    relative_l2: float | None = None
    update_cosine: float | None = None  # the worst; a few huge residual dimensions flatter the plain cosine


@dataclass(frozen=True)
class Report:
    precision: str
    kernels: str
    findings: list[Finding]  # by stage, then layer
    # What the precision costs, against float32 arithmetic on the file's own weights:
    tokens: int
    kl_divergence: float
    same_best_token: float
    # The oracle shares our reading of the architecture. That the model can copy is evidence from outside it.
    copied: float | None  # the share of a passage's tokens that it gives back; None for a random model

    @property
    def is_misread(self) -> bool:
        """Or else its weights are untrained or damaged."""
        return self.copied is not None and self.copied < TRAINED_COPIES

    @property
    def first_off(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.is_off), None)


class Oracles(NamedTuple):
    exact: Oracle  # the file's own weights
    unrounded: Oracle  # the packed weights
    rounded: Oracle  # and with activations and the cache rounded as the kernels round them


def diagnose(
    source: str, options: EngineOptions, text: str, on_layer: Callable[[int], object] = int
) -> Report:
    """`on_layer` is given the number of layers after each of them."""
    path = fetch_for(source, OPTIONS)
    checkpoint = open_checkpoint(path)
    if checkpoint.embedder:
        raise ModelError(f"{source} is an embedding model, and only those that write text can be diagnosed.")
    if checkpoint.loras:
        raise ModelError(f"{source} is an adapter. Diagnose its base, or the two merged.")
    config = checkpoint.config
    architecture = checkpoint.architecture
    length = min(config.context, max(MOST_LOGITS, _widest_window(config) + PAST_WINDOW))
    own_options = OPTIONS.replace(
        precision=options.precision, bf16_dots=options.bf16_dots, max_context=length
    )
    model = load_model(path, own_options)
    opening, own = _in_a_reply(checkpoint.tokenizer, text, length)
    tokens = [*opening, *islice(cycle(own), length - len(opening))]
    scored = slice(max(0, len(opening) - 1), min(len(opening) + len(own), length, MOST_LOGITS))

    packed = packed_matrices(checkpoint, model.weights)
    matrices = stored_matrices(checkpoint, packed), unrounded(packed), packed
    oracles = Oracles(
        *(Oracle(architecture, each, model.weights.arrays, options.bf16_dots) for each in matrices)
    )
    tables = [table for table in TABLES if table in model.weights.arrays]
    findings = [_check_weights(oracles.exact.matrices, packed, None, tables)]
    trace = oracles.exact.embed(tokens)
    smooth = drifted = oracles.rounded.embed(tokens[: scored.stop])
    for layer in range(len(config.layers)):
        weights = architecture.layer_weights(config.width, config.layers[layer]).values()
        roles = [role for weight in weights if weight.is_matrix for role in weight.parts]
        findings.append(_check_weights(oracles.exact.matrices, packed, layer, roles))
        findings += _check_layer(model, oracles, layer, trace)
        trace = oracles.exact.layer(trace, layer)
        smooth = oracles.unrounded.layer(smooth, layer)
        drifted = oracles.rounded.layer(drifted, layer)
        on_layer(len(config.layers))

    hidden = Harness(model.runner, model.layout).outputs(tokens[: scored.stop], scored.start)
    served = _served_logits(model, hidden)
    expected = oracles.rounded.logits(drifted.x[scored])
    rounding, _ = _compare_logits(oracles.unrounded.logits(smooth.x[scored]), expected)
    divergence, _ = _compare_logits(expected, served)
    limit = DIVERGENCE_MARGIN * rounding + FLOAT_DIVERGENCE
    findings.append(Finding("logits", None, divergence, not divergence <= limit < np.inf, limit))
    findings.sort(key=lambda finding: STAGES.index(finding.stage))
    cost = _compare_logits(oracles.exact.logits(trace.x[scored]), served)
    copied = _copied(model, text) if checkpoint.tensors else None
    return Report(model.card.precision, model.card.kernels, findings, len(served), *cost, copied)


def _in_a_reply(tokenizer: Tokenizer, text: str, length: int) -> tuple[tuple[int, ...], list[int]]:
    """What comes before the text, and its own tokens. Outside a turn, a tuned Gemma 4 is chaotic."""
    if len(own := tokenizer.encode(text)) < 2:
        raise ModelError("The text has fewer than two tokens. Give a few paragraphs.")
    opening = _asking(tokenizer, "Write a few paragraphs.")
    if len(opening) >= min(length, MOST_LOGITS) // 2:
        opening = tokenizer.encode_prompt("").tokens
    return opening, own


def _asking(tokenizer: Tokenizer, request: str) -> tuple[int, ...]:
    try:
        return tokenizer.encode_chat([Message("user", request)], without_thinking(FIXED_DATE))
    except RequestError:
        return tokenizer.encode_prompt(f"{request}\n\n").tokens


def _check_weights(stored: Matrices, packed: Matrices, layer: int | None, roles: list[str]) -> Finding:
    errors = []
    is_off = False
    for role in roles:
        matrix = packed(role, layer or 0)
        block = INT8_COLUMNS if matrix.precision == "int8" else BLOCK_COLUMNS
        for original, kept in zip(stored(role, layer or 0).parts(), matrix.parts(), strict=True):
            peaks, misses = (
                np.abs(part).reshape(-1, block).max(axis=1) for part in (original, kept - original)
            )
            errors.append(float(np.max(misses / peaks.clip(0.01))))  # smaller blocks have subnormal scales
            is_off |= not errors[-1] <= WORST_WEIGHT.get(matrix.precision or "bf16", WORST_KEPT_WEIGHT)
    return Finding("weights", layer, max(errors), is_off)


def _check_layer(model: LoadedModel, oracles: Oracles, layer: int, trace: Trace) -> Iterator[Finding]:
    oracle = oracles.rounded
    config = oracle.architecture.config
    x = trace.x
    window = _widest_window(config)
    runner, layout = layer_runner(oracle, model.weights.arrays, model.card.kernels, layer, trace)
    after = oracle.layer(trace, layer)
    short = range(min(SHORT, len(x), window - 2 if window else SHORT))
    smooth = oracles.unrounded.layer(trace, layer)
    is_clear = ~np.broadcast_to(after.close_calls | smooth.close_calls, len(x))
    rounding = _update_error(after.x[is_clear], smooth.x[is_clear], x[is_clear])
    limit = UPDATE_MARGIN * rounding + FLOAT_UPDATE

    def compare(stage: str, outputs: np.ndarray, end: int, twin: np.ndarray | None = None) -> Finding:
        rows = slice(end - len(outputs), end)
        got, wanted, given = (
            part[is_clear[rows]].astype(np.float64) for part in (outputs, after.x[rows], x[rows])
        )
        cosines = _cosines(got, wanted)
        misses = np.linalg.norm(got - wanted, axis=1)
        error = _update_error(got, wanted, given)
        # However a token is batched or cached, its bits are promised to be those of a plain prefill.
        is_off = not error <= limit or (twin is not None and not np.array_equal(outputs, twin[rows]))
        relative = np.linalg.norm(misses) / np.linalg.norm(wanted)
        figures = cosines.mean(), cosines.min(), relative, _cosines(got - given, wanted - given).min()
        return Finding(stage, layer, error, is_off, limit, *map(float, figures))

    plain = Harness(runner, layout).outputs(short)
    half = len(short) * 3 // 4
    yield compare("prefill", plain, len(short))
    warm = Harness(runner, layout)
    others = [short[::-1][: len(short) // share] for share in (2, 3, 5)]
    for stage, outputs in (
        ("chunked prefill", Harness(runner, layout, step_tokens=len(short) // 2 - 2).outputs(short)),
        ("cached decode", Harness(runner, layout).outputs(short, half, one_by_one=True)),
        ("in a batch", warm.outputs(short, beside=others)),
        ("prefix hit", warm.outputs(short, half)),
    ):
        yield compare(stage, outputs, len(short), plain)
    if 0 < window <= len(x) - PAST_WINDOW:

        def from_edge(tokens: Iterable[int]) -> np.ndarray:
            return Harness(runner, layout).outputs(tokens, window - 1)

        def oracle_feels(tokens: list[int], last: int) -> bool:
            cached = {group: [each[:, tokens] for each in parts] for group, parts in trace.cached.items()}
            changed = oracle.layer(replace(trace, x=x[tokens], cached=cached), layer)
            return not np.array_equal(changed.x[window - 1 + last], after.x[window - 1 + last])

        outputs = from_edge(range(len(x)))
        finding = compare("past the window", outputs, len(x))
        is_widest = config.layers[layer].window == window
        if is_widest and not _window_is_exact(from_edge, oracle_feels, outputs, len(x)):
            finding = replace(finding, is_off=True)
        yield finding


def _copied(model: LoadedModel, text: str) -> float:
    """A trained model, base or tuned, can repeat what it has just read, unless it is run wrongly."""
    tokenizer = model.card.tokenizer
    passage = tokenizer.decode(tokenizer.encode(text)[: min(PASSAGE, model.layout.context // 4)]).strip()
    prompt = _asking(tokenizer, f"Repeat this exactly:\n\n{passage}")
    copy = tokenizer.encode(passage)
    tokens = (*prompt, *copy)[-model.layout.context :]
    wanted = copy[len(copy) // 4 :]  # by when even a base model has seen what is going on
    hidden = Harness(model.runner, model.layout).outputs(tokens[:-1], len(tokens) - len(wanted) - 1)
    return float(np.mean(_served_logits(model, hidden).argmax(axis=1) == wanted))


def _widest_window(config: ModelConfig) -> int:
    return max(spec.window or 0 for spec in config.layers)


def _window_is_exact(
    from_edge: Callable[[list[int]], np.ndarray],
    oracle_feels: Callable[[list[int], int], bool],
    outputs: np.ndarray,
    length: int,
) -> bool:
    """One key too many or too few hides in the rounding. So see how far a changed token is felt.

    Row i of `outputs` is the last that can see token i. Sharp attention may give that too little weight to
    tell, so the window is too short only if the oracle often feels what is not felt here.
    """
    felt = 0
    missed = 0
    for last in range(PAST_WINDOW):
        tokens = [*range(1, last + 2), *range(last + 1, length)]
        changed = from_edge(tokens)
        if not np.array_equal(changed[last + 1 :], outputs[last + 1 :]):
            return False
        if np.array_equal(changed[last], outputs[last]):
            missed += oracle_feels(tokens, last)
        else:
            felt += 1
        if felt == 2 or missed == 4:
            break
    return felt > 0 or missed < 4


def _update_error(got: np.ndarray, wanted: np.ndarray, given: np.ndarray) -> float:
    """The worst row's miss, as a share of what the layer adds to that row."""
    return float(np.max(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted - given, axis=1)))


def _served_logits(model: LoadedModel, hidden: np.ndarray) -> np.ndarray:
    rows = model.head.score(hidden, [LogitsRequest("all")] * len(hidden))
    return np.stack([np.array(scores.logits) for scores in rows])


def _compare_logits(expected: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """Their mean KL divergence, and how often their best tokens agree."""
    rows = []
    for pair in zip(expected, found, strict=True):
        log_p, log_q = (logits - np.float32(log_total(logits)) for logits in pair)
        divergence = np.sum(np.exp(log_p) * (log_p - log_q), dtype=np.float64)
        rows.append((divergence, log_p.argmax() == log_q.argmax()))
    divergence, agreement = np.mean(rows, axis=0)
    return max(0.0, float(divergence)) if np.isfinite(divergence) else np.inf, float(agreement)


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sum(a * b, axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
