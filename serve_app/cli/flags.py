"""Flags, and types of value, that several commands take. argparse names a type's function in its errors."""

import argparse

from pydantic import ByteSize, TypeAdapter

from gemma_engine.types import PRECISIONS


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help="as for `serve`")


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=("auto", *PRECISIONS), default="auto")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def size(text: str) -> int:
    if not text[-1:].isalpha():
        raise argparse.ArgumentTypeError(f"{text!r} needs a unit, as in 256GiB")
    return TypeAdapter(ByteSize).validate_python(text)
