"""Race gemma-serve against llama-server on the same files and cores, and against OpenVINO GenAI.

Every contender runs on the cores that this command may use: choose them with taskset.
"""

import argparse
import json
import shlex
import shutil
import signal
import sys
import sysconfig
from dataclasses import asdict
from pathlib import Path
from statistics import median

from gemma_engine.errors import ModelError
from gemma_engine.kernels.limits import measure_limits
from gemma_engine.loading import open_checkpoint
from gemma_engine.system.topology import processor_name, read_topology, usable_cores
from loadtest.race import RaceError
from loadtest.race.contenders import CONTENDERS, FULL_HEAD, LLAMA, OPENVINO, OURS, Programs, can_run, started
from loadtest.race.heats import Heat, run_heat, schedule
from loadtest.race.llama import Settings, candidate_settings
from loadtest.race.plot import plot
from loadtest.race.report import Machine, markdown, summarise
from loadtest.race.rows import GROUPS, ROWS, Row, select_rows


def race(programs: Programs, rows: list[Row], contenders: list[str], rounds: int, out: Path) -> None:
    configs = {row.model: open_checkpoint(str(programs.models / row.model)).config for row in rows}
    machine = Machine(
        processor_name(), programs.threads, *measure_limits(read_topology().seats(programs.threads))
    )
    heats: list[Heat] = []
    commands: dict[str, dict[str, str]] = {row.name: {} for row in rows}
    try:
        for round_number, launch, its_rows in schedule(programs, rows, contenders, rounds):
            with started(launch, out) as running:
                for row in its_rows:
                    heats.append(run_heat(running, launch.contender, row, round_number))
                    commands[row.name][launch.contender] = shlex.join(launch.command)
                    _report_progress(heats[-1])
    finally:  # a race is long: keep what it has found, whatever ends it
        if heats:
            results = summarise(rows, heats, machine, configs)
            record = {
                "machine": asdict(machine),
                "commands": commands,
                "results": [asdict(result) for result in results],
                "heats": [asdict(heat) for heat in heats],
            }
            table = markdown(results, machine, rounds=heats[-1].round + 1)
            (out / "race.json").write_text(json.dumps(record, indent=1))
            (out / "race.md").write_text(table, "utf-8")
            plot(results, out / "race.png")
            print(f"{table}\nWritten to {out}: race.md, race.json, race.png")


def tune(programs: Programs, rows: list[Row], rounds: int, out: Path) -> None:
    for row in rows:
        times: dict[Settings, list[float]] = {settings: [] for settings in candidate_settings(row)}
        for round_number in range(rounds):
            for settings, seconds in times.items():
                with started(programs.launch(LLAMA, row, settings), out) as running:
                    heat = run_heat(running, LLAMA, row, round_number)
                seconds.append(heat.seconds)
                _report_progress(heat)
        print(f"{row.name}, fastest first. The first belongs in BEST, in loadtest/race/llama.py:")
        for settings in sorted(times, key=lambda settings: median(times[settings])):
            print(f"{median(times[settings]):9.2f} s  {settings}", flush=True)


def _report_progress(heat: Heat) -> None:
    print(f"round {heat.round + 1}: {heat.row}, {heat.contender}, {heat.seconds:.2f} s", file=sys.stderr)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.race", description=__doc__)
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--openvino-python", metavar="PATH", help="a Python that has openvino-genai")
    parser.add_argument(
        "--gemma-serve",
        type=shlex.split,
        default=[str(Path(sysconfig.get_path("scripts")) / "gemma-serve")],
        metavar="COMMAND",
        help="default: the one installed with this Python",
    )
    parser.add_argument("--models", type=Path, required=True, metavar="FOLDER", help="holds the GGUF files")
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=[*GROUPS, *ROWS],
        default=["table"],
        metavar="NAME",
        help=f"groups ({', '.join(GROUPS)}; default: table) or rows ({', '.join(ROWS)})",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        help="default: all, but openvino only with --openvino-python. "
        "full-head is gemma-serve with --no-screened-head; in-process is its bare engine",
    )
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--out", type=Path, default=Path("build/race"), help="default: build/race")
    parser.add_argument("--tune", action="store_true", help="compare llama-server's settings instead")
    arguments = parser.parse_args()

    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    arguments.contenders = arguments.contenders or [
        name for name in CONTENDERS if name != OPENVINO or arguments.openvino_python
    ]
    contenders = {LLAMA} if arguments.tune else set(arguments.contenders)
    for row in select_rows(arguments.rows):
        for name in filter(None, (row.model, OPENVINO in contenders and row.openvino_model)):
            if not (arguments.models / name).exists():
                parser.error(f"the row {row.name} needs {arguments.models / name}, which does not exist")
    if OPENVINO in contenders and not shutil.which(arguments.openvino_python or ""):
        parser.error("give a Python that has openvino-genai with --openvino-python")
    if LLAMA in contenders and not shutil.which(arguments.llama_server):
        parser.error(f"{arguments.llama_server} is not a program: give its path with --llama-server")
    if contenders & {OURS, FULL_HEAD} and not any(map(shutil.which, arguments.gemma_serve[:1])):
        parser.error("gemma-serve is not installed: install it, or give its command with --gemma-serve")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running server is stopped too
    programs = Programs(
        (arguments.llama_server,),
        tuple(arguments.gemma_serve),
        arguments.models.resolve(),
        usable_cores(),
        arguments.openvino_python,
    )
    rows = select_rows(arguments.rows)
    arguments.out.mkdir(parents=True, exist_ok=True)
    try:
        if arguments.tune:
            tune(programs, [row for row in rows if can_run(LLAMA, row)], arguments.rounds, arguments.out)
        else:
            race(programs, rows, list(dict.fromkeys(arguments.contenders)), arguments.rounds, arguments.out)
    except (ModelError, RaceError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")


if __name__ == "__main__":
    main()
