"""`gemma-serve diagnose`: is the fast path right on this CPU, and what does a precision cost?"""

from __future__ import annotations

import argparse
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_json
from tqdm import tqdm

from gemma_engine.types import EngineOptions
from serve_app.cli.console import read_user_text
from serve_app.cli.flags import add_engine_options, add_model

if TYPE_CHECKING:
    from gemma_engine.diagnosis import Finding, Report

SAMPLE = """\
The ferry left the harbour at ten past six, a little late, because a farmer had turned up with forty \
sheep and no ticket. By the time it cleared the lighthouse the fog had lifted, and the passengers could \
see the three islands that it would call at before noon. The first has a school, a shop and about two \
hundred people. The second has only a bird observatory, whose warden counts puffins every June and sends \
the figures to the mainland by post.

Tides here are among the strongest in the country. Twice a day, a cubic kilometre of water is forced \
through a channel less than a mile wide, and the current can reach nine knots. Engineers have long \
wanted to put turbines on the sea bed, but the same force that would drive them makes them very hard to \
repair. A diver has about twenty minutes of slack water in which to work, and the weather allows that on \
perhaps one day in three.

def slack_minutes(high_tide, low_tide):
    return max(0, 45 - 6 * abs(high_tide - low_tide))

"We shall get there," said the captain, "but I would not care to say when."
"""


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("diagnose", help="check the kernels against float32, and price a precision")
    parser.set_defaults(run=run)
    add_model(parser)
    add_engine_options(parser, "precision", "bf16_dots")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="a few paragraphs like those you will serve"
    )
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")


def run(args: argparse.Namespace) -> None:
    from gemma_engine.diagnosis import diagnose  # imports JAX, which the other commands do without

    text = read_user_text(args.text) if args.text else SAMPLE
    with tqdm(unit="layer", disable=None, leave=False) as bar:

        def advance(layers: int) -> None:
            bar.total = layers
            bar.update()

        report = diagnose(
            args.model, EngineOptions(precision=args.precision, bf16_dots=args.bf16_dots), text, advance
        )
    if args.json:
        first_off = report.first_off and asdict(report.first_off)
        print(
            to_json(
                asdict(report) | {"first_off": first_off, "is_misread": report.is_misread},
                indent=2,
                inf_nan_mode="null",
            ).decode()
        )
    else:
        print(_table(report), _verdict(report), sep="\n\n")
    if report.first_off or report.is_misread:
        raise SystemExit(1)


def _table(report: Report) -> str:
    lines = []
    for stage, findings in groupby(report.findings, lambda finding: finding.stage):
        rows = list(findings)
        cosines = "  mean cos  worst cos  relative L2  update cos" if rows[0].mean_cosine is not None else ""
        limit = "    limit" if rows[0].limit is not None else ""
        lines += ["", f"{stage:<16}{'error':>9}{limit}{cosines}", *map(_row, rows)]
    return "\n".join(lines).strip()


def _row(finding: Finding) -> str:
    row = f"  {_place(finding):<14}{finding.error:9.1e}"
    if finding.limit is not None:
        row += f"{finding.limit:9.1e}"
    if finding.mean_cosine is not None:
        row += f"{finding.mean_cosine:10.6f}{finding.worst_cosine:11.6f}"
        row += f"{finding.relative_l2:13.1e}{finding.update_cosine:12.6f}"
    return row + ("  OFF" if finding.is_off else "")


def _verdict(report: Report) -> str:
    cost = (
        f"{report.precision} costs a KL divergence of {report.kl_divergence:.4f} nats from float32, "
        f"and keeps the best token at {report.same_best_token:.1%} of {report.tokens} positions."
    )
    if report.copied is not None:
        cost += f"\nAsked to repeat a passage, the model gets {report.copied:.0%} of its tokens right"
        failure = ". A trained one gets over 80%: these weights are untrained, damaged or misread."
        cost += failure if report.is_misread else ", as a trained one does."
    if off := report.first_off:
        return f"{cost}\nThe {report.kernels} path is off. First at: {off.stage}, {_place(off)}."
    return f"{cost}\nThe {report.kernels} path is right at every stage."


def _place(finding: Finding) -> str:
    if finding.layer is not None:
        return f"layer {finding.layer}"
    return "embedding" if finding.stage == "weights" else "whole model"
