"""Flags, and types of value, that several commands take. argparse names a type's function in its errors."""

import argparse
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter

from gemma_engine.types import PRECISIONS


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help="as for `serve`")


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=("auto", *PRECISIONS), default="auto")


def add_vision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mmproj", metavar="FILE", help="the vision tower (default: the model's, or one beside it)"
    )
    parser.add_argument("--no-images", dest="images", action="store_false", help="leave the vision tower out")


def add_drafter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-drafter", dest="drafter", action="store_false", help="leave out one that came with the model"
    )


def add_today(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--today",
        type=day,
        metavar="YYYY-MM-DD",
        help=f"the date that chat templates see (default: {default})",
    )


def add_adapters(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument(
        "--adapter",
        dest="adapters",
        action=_AddAdapter,
        default={},
        metavar="NAME=PATH",
        help=f"a LoRA, as a PEFT folder, a Hugging Face id or a GGUF file, {text}",
    )


class _AddAdapter(argparse.Action):
    def __call__(self, parser: object, args: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        name, equals, place = text.partition("=")
        if not equals or Path(text).exists():
            name, place = Path(text).absolute().name.removesuffix(".gguf"), text
        if not (name and place):
            raise argparse.ArgumentError(self, f"{text!r} is not NAME=PATH")
        if name in args.adapters:
            raise argparse.ArgumentError(self, f"two are called {name!r}: give each its own NAME")
        args.adapters = args.adapters | {name: place}


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date such as 2026-03-04") from None


def size(text: str) -> int:
    if not text[-1:].isalpha():
        raise argparse.ArgumentTypeError(f"{text!r} needs a unit, as in 256GiB")
    return TypeAdapter(ByteSize).validate_python(text)
