"""`gemma-serve list` and `gemma-serve rm`: the models on this machine's disk."""

import argparse

from gemma_engine.loading.inventory import StoredModel, find_stored, remove, stored_models
from serve_app.cli.console import UsageError, print_table, readable_size


def add_parser(commands: argparse._SubParsersAction) -> None:
    commands.add_parser("list", help="show the models on this disk").set_defaults(run=show)
    parser = commands.add_parser("rm", help="remove downloaded models, and packed copies")
    parser.set_defaults(run=remove_models)
    parser.add_argument("names", nargs="+", metavar="NAME", help="as `list` shows it")


def show(_: argparse.Namespace) -> None:
    if models := stored_models():
        print_table([("NAME", "FROM", "FILES", "PACKED"), *map(_row, models)])
    else:
        print("No model is on this disk. `gemma-serve pull MODEL` gets one.")


def remove_models(args: argparse.Namespace) -> None:
    """Nothing is removed unless every name is good."""
    models = stored_models()
    named = list(dict.fromkeys(find_stored(name, models) for name in args.names))
    for model in named:
        if not (model.download or model.packed):
            raise UsageError(f"{model.name} is Ollama's, and has no packed copy here: `ollama rm` removes it")
    staying = [model for model in models if model not in named]
    for model in named:
        remove(model, staying)
        if model.download or not model.place:
            print(f"Removed {model.name}.")
        else:
            print(f"Removed the packed copy of {model.name}. Its own files are left as they are.")


def _row(model: StoredModel) -> tuple[str, ...]:
    precisions = ", ".join(sorted({copy.precision for copy in model.packed if copy.precision}))
    packed = readable_size(model.packed_bytes) + (f" ({precisions})" if precisions else "")
    return (
        model.name,
        model.origin,
        readable_size(model.file_bytes) if model.files else "-",
        packed if model.packed else "-",
    )
