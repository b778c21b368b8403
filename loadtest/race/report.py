"""From heats to results, and results to Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from gemma_engine.types import ModelConfig
from loadtest.race.contenders import CONTENDERS, FULL_HEAD, IN_PROCESS, OURS, PEERS, targets_of
from loadtest.race.heats import Heat
from loadtest.race.limits import least_work
from loadtest.race.rows import Row


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int
    bytes_per_second: float
    multiply_adds_per_second: float  # in float32


@dataclass(frozen=True)
class Result:
    """One contender on one row. Times are medians over the rounds."""

    row: Row
    contender: str
    seconds: float
    fastest_seconds: float
    slowest_seconds: float
    tokens_per_second: float  # of prompts and replies together
    first_token_seconds: float
    between_tokens_seconds: float | None
    peak_bytes: int
    speedups: dict[str, float]  # each peer's time divided by this one
    share_of_in_process: float | None  # of its throughput
    share_of_bandwidth: float | None
    share_of_arithmetic: float | None


def summarise(
    rows: Sequence[Row], heats: Sequence[Heat], machine: Machine, configs: Mapping[str, ModelConfig]
) -> list[Result]:
    results = []
    for row in rows:
        runs = {name: [h for h in heats if (h.row, h.contender) == (row.name, name)] for name in CONTENDERS}
        times = {name: median(heat.seconds for heat in run) for name, run in runs.items() if run}
        for name, seconds in times.items():
            run = runs[name]
            ours = name not in PEERS
            work = least_work(configs[row.model], row, screened_head=name != FULL_HEAD)
            gaps = [heat.between_tokens_seconds for heat in run if heat.between_tokens_seconds is not None]
            result = Result(
                row=row,
                contender=name,
                seconds=seconds,
                fastest_seconds=min(heat.seconds for heat in run),
                slowest_seconds=max(heat.seconds for heat in run),
                tokens_per_second=row.clients * (row.prompt + row.output) / seconds,
                first_token_seconds=median(heat.first_token_seconds for heat in run),
                between_tokens_seconds=median(gaps) if gaps else None,
                peak_bytes=max(heat.peak_bytes for heat in run),
                speedups={peer: times[peer] / seconds for peer in PEERS if ours and peer in times},
                share_of_in_process=times[IN_PROCESS] / seconds
                if name == OURS and IN_PROCESS in times
                else None,
                share_of_bandwidth=work.bytes / seconds / machine.bytes_per_second if ours else None,
                share_of_arithmetic=(
                    work.multiply_adds / seconds / machine.multiply_adds_per_second if ours else None
                ),
            )
            results.append(result)
    return results


def markdown(results: Sequence[Result], machine: Machine, rounds: int) -> str:
    """A line for each row, and then one for each contender in it."""
    legend = (
        f"{machine.processor}, {machine.threads} threads. Measured limits: "
        f"{machine.bytes_per_second / 1e9:.1f} GB/s, and {machine.multiply_adds_per_second / 1e9:.1f} G "
        f"float32 multiply-adds/s, which integer kernels can pass. Medians of {rounds} interleaved rounds. "
        "Work is clients \u00d7 (prompt + output tokens), and tokens/s counts both.\n"
    )
    ours = [_headline(result) for result in results if result.contender == OURS]
    tables = (_table(lines) for lines in (ours, [_cells(result) for result in results]) if lines)
    return "\n".join([legend, *tables])


def _table(lines: Sequence[Mapping[str, str]]) -> str:
    rows = [list(lines[0]), ["---"] * len(lines[0]), *(list(line.values()) for line in lines)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _headline(result: Result) -> dict[str, str]:
    return {
        "row": result.row.name,
        "work": result.row.describe(),
        "our seconds": f"{result.seconds:.2f}",
        **{peer: _against(peer, result) for peer in PEERS},
    }


def _cells(result: Result) -> dict[str, str]:
    row = result.row
    gap = result.between_tokens_seconds
    spread = f"{result.fastest_seconds:.2f}-{result.slowest_seconds:.2f}"
    return {
        "row": row.name,
        "work": row.describe(),
        "contender": result.contender,
        "seconds (range)": f"{result.seconds:.2f} ({spread})",
        "tokens/s": f"{result.tokens_per_second:.1f}",
        **{f"{peer}'s time / this (target)": _against(peer, result) for peer in PEERS},
        "first token, s": f"{result.first_token_seconds:.2f}",
        "between tokens, ms": _optional(gap and gap * 1000, ".1f"),
        "peak PSS, MiB": f"{result.peak_bytes / 2**20:,.0f}",
        "of bandwidth": _optional(result.share_of_bandwidth, ".0%"),
        "of arithmetic": _optional(result.share_of_arithmetic, ".0%"),
        "of in-process": _optional(result.share_of_in_process, ".0%"),
    }


def _against(peer: str, result: Result) -> str:
    speedup = result.speedups.get(peer)
    target = targets_of(result.row).get(peer)
    if speedup and target and result.contender == OURS:
        return f"{speedup:.2f} ({target}: {'met' if speedup >= target else '**missed**'})"
    return _optional(speedup, ".2f")


def _optional(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
