"""The `gemma-serve` command."""

import argparse
import re
import sys
from collections.abc import Sequence

from deployments.ray_adapter.local_cluster import ClusterError
from gemma_engine import __version__
from gemma_engine.errors import ModelError
from serve_app.cli import (
    audit,
    batch,
    bench,
    diagnose,
    execute,
    lens,
    plan,
    prefix_store,
    ps,
    pull,
    serve,
    stored,
)
from serve_app.cli.console import (
    INTERRUPTED,
    READER_LEFT,
    UsageError,
    complain,
    flush_output,
    say,
    showing_engine_progress,
)
from serve_app.cli.other_servers import advice

_COMMANDS = serve, ps, pull, stored, batch, plan, bench, diagnose, lens, prefix_store, audit, execute


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(argv)
        with showing_engine_progress():
            args.run(args)
    except (ClusterError, ModelError, UsageError) as error:
        complain(f"gemma-serve: {error}")
        return 1
    except KeyboardInterrupt:
        say("Stopped.")
        return INTERRUPTED
    except BrokenPipeError:
        return READER_LEFT
    finally:
        flush_output()
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gemma-serve", description="Serve Gemma on CPUs, with OpenAI's, Anthropic's and Ollama's APIs."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    own = commands.choices.get(name, parser)
    # First, because argparse would read -hf as a call for help.
    if name != "exec" and (lines := advice(arguments, re.findall(r"--[\w-]+", own.format_usage()))):
        own.error("; ".join(lines))
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        own.error(f"unrecognized arguments: {' '.join(unknown)}")
    return args
