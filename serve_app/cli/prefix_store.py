"""`gemma-serve prefix-store`: what a store holds, and emptying it."""

import argparse
from datetime import datetime
from pathlib import Path

from gemma_engine.cache.store import Folder
from gemma_engine.system.memory import GIB
from serve_app.cli.console import UsageError, counted


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("prefix-store", help="show or clear the prefixes that are kept on disk")
    parser.set_defaults(run=run)
    parser.add_argument("action", choices=("show", "clear"), help="either is safe while a service runs")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="as given to --prefix-store")


def run(args: argparse.Namespace) -> None:
    folder = Folder(args.folder.expanduser())
    try:
        if not folder.exists():
            raise UsageError(f"there is no prefix store in {args.folder}")
        files = list(folder.files())
        if args.action == "clear":
            folder.clear()
    except OSError as error:
        raise UsageError(f"cannot {args.action} {args.folder}: {error.strerror}") from None
    held = f"{counted(len(files), 'file')} of {sum(file.size for file in files) / GIB:.2f} GiB"
    if args.action == "clear":
        print(f"Removed {held}.")
    elif files:
        print(f"{held}. The stalest was last used on {datetime.fromtimestamp(min(files).used_at):%F at %R}.")
    else:
        print("It is empty.")
