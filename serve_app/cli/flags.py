"""Flags, and types of value, that several commands take. argparse names a type's function in its errors."""

import argparse
import os
from datetime import date
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ByteSize, TypeAdapter, ValidationError

from gemma_engine.types.options import EngineOptions, Flag
from serve_app.cli.console import UsageError


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help="as for `serve`")


def add_engine_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """The flags of these `EngineOptions`. Their values are checked by the options themselves."""
    for name in names:
        field = EngineOptions.model_fields[name]
        flag = next(each for each in field.metadata if isinstance(each, Flag))
        settings: dict[str, Any] = {
            "dest": name,
            "default": parser.argument_default or field.default,
            "help": flag.text,
        }
        if field.annotation is bool:
            settings["action"] = "store_false"
        elif name == "adapters":
            settings |= {"action": _AddAdapter, "metavar": flag.metavar}
        elif get_origin(field.annotation) is Literal:
            settings["choices"] = get_args(field.annotation)
        else:
            settings |= {"type": os.path.abspath if flag.is_path else str, "metavar": flag.metavar}
        if type(field.default) in (int, str):
            settings["help"] += f" (default: {field.default})"
        parser.add_argument(flag_of(name), **settings)


def flag_of(name: str) -> str:
    """Of a setting."""
    if name == "adapters":
        return "--adapter"
    option = EngineOptions.model_fields.get(name)
    is_switch = option is not None and option.annotation is bool
    return ("--no-" if is_switch else "--") + name.replace("_", "-")


def given_fields(args: argparse.Namespace, owner: type[BaseModel]) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in owner.model_fields}


def explain(error: ValidationError, config: Path | None = None) -> UsageError:
    """Its first fault, as one in that file, or else in the flags."""
    fault = error.errors()[0]
    if config and fault["loc"]:
        return UsageError(f"{config}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}")
    if fault["type"] == "value_error" and isinstance(fault["input"], dict):  # two settings disagree
        return UsageError(str(fault["ctx"]["error"]))
    return UsageError(f"{flag_of(str(fault['loc'][-1]))} cannot be {fault['input']!r}: {fault['msg']}")


def add_today(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--today",
        type=day,
        metavar="YYYY-MM-DD",
        help=f"the date that chat templates see (default: {default})",
    )


class _AddAdapter(argparse.Action):
    def __call__(self, parser: object, args: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        name, equals, place = text.partition("=")
        if not equals or Path(text).exists():
            name = Path(text).absolute().name.removesuffix(".gguf")
            place = text
        if not (name and place):
            raise argparse.ArgumentError(self, f"{text!r} is not NAME=PATH")
        earlier = getattr(args, "adapters", {})
        if name in earlier:
            raise argparse.ArgumentError(self, f"two are called {name!r}: give each its own NAME")
        args.adapters = earlier | {name: place}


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
