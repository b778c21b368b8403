"""The results as a picture: a panel for each figure, a group of bars for each row."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from loadtest.race.contenders import FULL_HEAD, IN_PROCESS, LLAMA, OPENVINO, OURS
from loadtest.race.report import Result

COLOURS = {
    LLAMA: "#999999",
    OPENVINO: "#555555",
    OURS: "#0072b2",
    FULL_HEAD: "#56b4e9",
    IN_PROCESS: "#e69f00",
}


def _share_of_limit(result: Result) -> float:
    return 100 * max(result.share_of_bandwidth or 0, result.share_of_arithmetic or 0)


PANELS: dict[str, Callable[[Result], float | None]] = {
    "llama-server's time / this (line: target)": lambda result: result.speedups.get(LLAMA),
    "Prompt and output tokens per second": lambda result: result.tokens_per_second,
    "Share of the nearer machine limit, %": _share_of_limit,
    "Time to first token, s": lambda result: result.first_token_seconds,
    "Time between tokens, ms": lambda result: 1000 * (result.between_tokens_seconds or 0),
    "Peak memory (PSS), MiB": lambda result: result.peak_bytes / 2**20,
}


def plot(results: Sequence[Result], path: Path) -> None:
    rows = list(dict.fromkeys(result.row for result in results))
    contenders = list(dict.fromkeys(result.contender for result in results))
    thickness = 0.8 / len(contenders)
    figure = Figure(figsize=(14, 2 + len(rows) * (0.4 + 0.25 * len(contenders))), layout="constrained")
    panels: list[Axes] = list(figure.subplots(2, 3, sharey=True, squeeze=False).flat)
    for panel, (title, value_of) in zip(panels, PANELS.items(), strict=True):
        for index, name in enumerate(contenders):
            values = {rows.index(r.row): value_of(r) or 0 for r in results if r.contender == name}
            places = [place - 0.4 + (index + 0.5) * thickness for place in values]
            bars = panel.barh(places, list(values.values()), thickness, color=COLOURS[name], label=name)
            panel.bar_label(bars, fmt=_label, padding=2, fontsize=7)
        panel.set_title(title, fontsize=10)
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    for place, row in enumerate(rows):
        if row.target:
            panels[0].vlines(row.target, place - 0.45, place + 0.45, color="black")
    panels[0].set_yticks(range(len(rows)), [f"{row.name}\n{row.describe()}" for row in rows])
    panels[0].invert_yaxis()
    figure.legend(
        *panels[1].get_legend_handles_labels(), loc="outside upper center", ncols=len(COLOURS), frameon=False
    )
    figure.savefig(path, dpi=110)


def _label(value: float) -> str:
    if not value:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
