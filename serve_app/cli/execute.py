"""`gemma-serve exec`: Ray's own commands, in the environment that `gemma-serve serve` gives its Ray."""

import argparse
import os
import socket
import sysconfig
from urllib.parse import urlsplit

from deployments.ray_adapter.environment import quiet_environment
from gemma_engine.system.paths import cache_dir
from serve_app.cli.console import UsageError


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "exec",
        help="run a command, such as `ray start` or `serve deploy`, so that Ray contacts no other machine",
        description="Run a command so that Ray stays on loopback and contacts no other machine. "
        "Start Ray and talk to it in this way, so that all the commands share one access token.",
    )
    parser.add_argument(
        "--multi-node", action="store_true", help="let Ray listen on the network, for a cluster of machines"
    )
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.program == "serve":
        _check_dashboard(args.arguments)
    home = cache_dir() / "ray-home"
    try:
        environment = quiet_environment(home, loopback_only=not args.multi_node)
    except OSError as error:
        raise UsageError(f"cannot write {home} ({error.strerror}): set GEMMA_SERVE_CACHE elsewhere") from None
    # Ray's commands are installed beside ours, even if that environment has not been activated.
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    try:
        os.execvpe(args.program, [args.program, *args.arguments], environment)
    except OSError as error:
        raise UsageError(f"cannot run {args.program}: {error.strerror}") from None


def _check_dashboard(arguments: list[str]) -> None:
    """These commands of Serve's talk to it, and give a hundred lines of traceback if it is not there."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-a", "--address", nargs="?", default=os.environ.get("RAY_DASHBOARD_ADDRESS"))
    given, rest = parser.parse_known_args(arguments)
    if not {*rest[:1]} & {"deploy", "status", "config", "shutdown"} or "--help" in rest:
        return
    try:
        address = urlsplit(given.address or "http://localhost:8265")
        if address.port:
            socket.create_connection((address.hostname, address.port), timeout=10).close()
    except ValueError:
        return  # Serve says what is wrong with it
    except OSError:
        raise UsageError(
            f"no Ray answers at {address.geturl()}: start one as `gemma-serve plan --nodes N` shows, "
            "or run the file on this machine with `gemma-serve serve --config FILE`"
        ) from None
