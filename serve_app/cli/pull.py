"""`gemma-serve pull`: download and pack ahead of time, or fill a folder for a server with no network."""

import argparse
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError
from tqdm import tqdm

from deployments.settings import ModelSettings, Settings
from gemma_engine.errors import ModelError
from gemma_engine.loading import Checkpoint, fetch, fetch_for, open_adapters, open_checkpoint
from gemma_engine.loading.copying import Copy
from gemma_engine.loading.draft import draft_precision, find_draft, open_draft
from gemma_engine.loading.formats.peft_config import is_peft
from gemma_engine.loading.formats.random_model import RANDOM_PREFIX
from gemma_engine.loading.formats.tower import StoredTower
from gemma_engine.loading.packing.weights import pack_ahead
from gemma_engine.loading.towers import choose_towers
from serve_app.cli.config_file import read_config
from serve_app.cli.console import UsageError, say
from serve_app.cli.flags import add_engine_options, explain, flag_of
from serve_app.cli.model_flags import add_models, given_models

_OPTIONS = ("precision", "images", "audio", "mmproj", "drafter", "draft_model", "adapters")


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "pull", help="download and pack models before they are served", argument_default=argparse.SUPPRESS
    )
    parser.set_defaults(run=run)
    add_models(parser, "as for `serve`")
    parser.add_argument("--config", type=Path, metavar="FILE", help="every model in that YAML")
    parser.add_argument(
        "--to",
        type=Path,
        metavar="FOLDER",
        help="copy their files there, for another machine, and pack nothing",
    )
    add_engine_options(parser, *_OPTIONS)


def run(args: argparse.Namespace) -> None:
    models = _read_models(args)
    copies: list[str] = []
    for model in models:
        say(f"Finding {model.model} ...")
        if model.model.startswith(RANDOM_PREFIX):
            raise UsageError(f"{model.model} has no files: its weights are drawn at each start")
        checkpoint = open_checkpoint(fetch_for(model.model, model.engine_options))
        draft = open_draft(model.draft_model, checkpoint)
        open_adapters(model.adapters, checkpoint)
        if "to" in args:
            copies += _copy(model, args.to)
        else:
            _pack(model, checkpoint, draft)
            say(f"{model.served_name} is ready to serve.")
    if "to" in args:
        say(f"Carry {args.to} to the server. Inside it, this serves what was copied:")
        print(f"gemma-serve serve {shlex.join([*copies, *_shared_flags(models)])}")


def _read_models(args: argparse.Namespace) -> list[ModelSettings]:
    given = given_models(args)
    if "config" in args and given[0]:
        raise UsageError(f"with --config, set {next(iter(given[0]))} in {args.config}, under `models`")
    if "config" not in args and "model" not in given[0]:
        raise UsageError("name a model, as in `gemma-serve pull 4b`, or give --config FILE")
    try:
        return Settings.model_validate(
            read_config(args.config) if "config" in args else {"models": given}
        ).models
    except ValidationError as error:
        raise explain(error, getattr(args, "config", None)) from None


def _pack(model: ModelSettings, checkpoint: Checkpoint, draft: Checkpoint | None) -> None:
    options = model.engine_options
    drafter = draft or find_draft(checkpoint, options)
    for part in (checkpoint, *choose_towers(checkpoint, options).values(), drafter):
        if isinstance(part, Checkpoint | StoredTower):
            precision = (
                draft_precision(part)
                if part is drafter and isinstance(part, Checkpoint)
                else options.precision
            )
            with tqdm(total=100, delay=1, disable=None, bar_format="{l_bar}{bar}| {remaining} left") as bar:
                if not pack_ahead(part, precision, lambda share: bar.update(100 * share - bar.n)):
                    raise ModelError(
                        f"The weight cache cannot keep {part.source}, so each start will pack it."
                    )
                bar.update(100 - bar.n)


def _copy(model: ModelSettings, folder: Path) -> Iterator[str]:
    """Gives the flags that serve it from inside the folder."""

    def copied(name: str) -> str:
        source = Path(fetch(name))
        own_name = source.stem if source.is_file() and source.suffix == ".gguf" else name
        own_name = source.name if Path(name).expanduser().is_dir() else own_name
        try:
            copy = Copy(source, folder / re.sub(r"[^\w.-]+", "--", own_name).strip(".-"))
            with tqdm(total=copy.missing_bytes, unit="B", unit_scale=True, delay=1, disable=None) as bar:
                copy.make(bar.update)
        except OSError as error:
            raise UsageError(f"cannot copy {name} to {folder}: {error.strerror}") from None
        say(f"{name} is in {copy.place}")
        return f"./{copy.place.relative_to(folder)}"

    if is_peft(Path(fetch(model.model))):
        raise UsageError(
            f"{model.model} is an adapter, and would look for its base on a hub: "
            "give the base as --model and this as --adapter, or merge the two"
        )
    yield from ("--model", copied(model.model), "--name", model.served_name)
    for field in ("draft_model", "mmproj"):
        if place := getattr(model, field):
            yield from (flag_of(field), copied(place))
    for name, place in model.adapters.items():
        yield from ("--adapter", f"{name}={copied(place)}")


def _shared_flags(models: list[ModelSettings]) -> list[str]:
    precisions = {model.precision for model in models}
    return ["--precision", *precisions] if len(precisions) == 1 and precisions != {"auto"} else []
