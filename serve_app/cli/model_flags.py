"""One model or several on a command line, for the commands whose flags are left out unless they are given."""

import argparse
from typing import Any

from deployments.settings import ModelSettings
from serve_app.cli.console import UsageError
from serve_app.cli.flags import flag_of, given_fields

# These make sense for one model only, so they go with the --model before them. Other flags hold for all.
_OWN = ("model", "name", "adapters", "draft_model", "mmproj", "lens", "decision_head")


def add_models(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--model", action=_AddModel, metavar="M", help=f"{text}; may be repeated")
    parser.add_argument("positional_models", nargs="*", metavar="MODEL", help="the same as --model")


def add_on_demand(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-demand", action="store_true", help="load a model when it is asked for, and unload it when idle"
    )
    parser.add_argument(
        "--idle-s", metavar="N", help="how long it stays loaded after a request (default: 300)"
    )


def given_models(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The fields of each, not yet validated. If none is named, one that has no `model`."""
    last = given_fields(args, ModelSettings)
    shared = {name: value for name, value in last.items() if name not in _OWN}
    earlier = getattr(args, "earlier_models", [])
    positional = [{"model": name} for name in getattr(args, "positional_models", ())]
    if positional and "model" not in last:
        last |= positional.pop()
    models = [*positional, *earlier, last]
    own = (flag_of(name) for model in models for name in _OWN[1:] if name in model)
    if positional and (flag := next(own, None)):
        raise UsageError(f"which model is {flag} for? Name each with --model, and put {flag} after its own")
    for name, value in shared.items():
        if any(model.get(name, value) != value for model in earlier):
            raise UsageError(
                f"{flag_of(name)} holds for every model: to set it for each, use a --config file"
            )
    return [model | shared for model in models]


class _AddModel(argparse.Action):
    def __call__(self, parser: object, args: argparse.Namespace, name: Any, flag: str | None = None) -> None:
        if "model" in args:
            args.earlier_models = [*getattr(args, "earlier_models", []), given_fields(args, ModelSettings)]
            for field in vars(args).keys() & _OWN:
                delattr(args, field)
        args.model = name
