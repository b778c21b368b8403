"""What the prefix store costs the race's rows, whose prompts it has never seen.

python -m loadtest.bench.store_cost MODELS e2b-prefill q8_0-prefill

A small cost is lost in the race's noise, so two services run side by side here, and take each round in turn.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from statistics import quantiles

from loadtest import SERVE
from loadtest.race.contenders import OURS, Launch, Running, started
from loadtest.race.rows import Row, select_rows


def seconds_for(server: Running, row: Row, round_number: int) -> float:
    """The pause is for writes that outlast the reply, which the other service must not pay for."""
    start = time.perf_counter()
    server.complete(row.prompts(round_number), row.output)
    seconds = time.perf_counter() - start
    time.sleep(0.3)
    return seconds


def measure(model: Path, rows: list[Row], rounds: int) -> None:
    with ExitStack() as stack:
        servers = []
        for has_store in (False, True):
            # Each has a temporary folder of its own, so that both claim all the cores.
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            command = "env", f"TMPDIR={folder}", *SERVE, str(model)
            flags = ("--prefix-store", folder) if has_store else ()
            servers.append(stack.enter_context(started(Launch(OURS, command + flags), Path(folder))))
        for row in rows:
            ratios = []
            for number in range(rounds + 1):
                order = (0, 1) if number % 2 else (1, 0)
                seconds = {each: seconds_for(servers[each], row, number) for each in order}
                ratios.append(seconds[1] / seconds[0])
            low, middle, high = quantiles(ratios[1:])  # the first warms up
            print(f"{row.name}: {middle:.3f} times as long, between quartiles of {low:.3f} and {high:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, help="the race's folder")
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    for model, rows in groupby(select_rows(args.rows), lambda row: row.model):
        measure(args.models / model, list(rows), args.rounds)


if __name__ == "__main__":
    main()
