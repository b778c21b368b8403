"""`gemma-serve lens`: makes the file that `--lens` takes."""

import argparse
from pathlib import Path

from tqdm import tqdm

from deployments.settings import ModelSettings
from gemma_engine.lens.band import band
from gemma_engine.lens.file import check_shapes, write_lens
from gemma_engine.lens.published import fetch_lens, published_source, read_published
from gemma_engine.loading import fetch, load_weights, open_checkpoint
from serve_app.cli.console import UsageError, read_user_text, say
from serve_app.cli.flags import add_model, count


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("lens", help="fit a Jacobian lens, or import a published one")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    fit = actions.add_parser("fit", help="fit a lens on a text; run it again to resume")
    fit.set_defaults(run=run_fit)
    fit.add_argument("--text", required=True, type=Path, metavar="FILE", help="some pages of ordinary prose")
    fit.add_argument(
        "--max-texts",
        type=count,
        default=100,
        metavar="N",
        help="pieces of 128 tokens to take (default: 100)",
    )
    fit.add_argument(
        "--first-layer", type=int, metavar="N", help="the lower, the slower (default: where the band starts)"
    )

    convert = actions.add_parser("import", help="convert a published .pt lens")
    convert.set_defaults(run=run_import)
    convert.add_argument(
        "source",
        nargs="?",
        help="a path, or OWNER/REPOSITORY/FILE on Hugging Face (default: Neuronpedia's, for a size of Gemma)",
    )

    for action in (fit, convert):
        add_model(action)
        action.add_argument(
            "-o", "--output", required=True, type=Path, metavar="FILE", help="the lens to make"
        )


def run_fit(args: argparse.Namespace) -> None:
    from gemma_engine.lens.fit import Fit, cut_texts  # imports JAX

    output = _new_file(args.output)
    corpus = read_user_text(args.text)
    checkpoint = open_checkpoint(fetch(args.model))
    if checkpoint.embedder:
        raise UsageError(f"{args.model} is an embedding model, which has no lens")
    last = len(checkpoint.config.layers) - 2
    first = min(band(checkpoint.config)[0], last) if args.first_layer is None else args.first_layer
    if not 0 <= first <= last:
        raise UsageError(f"--first-layer must be from 0 to {last} for this model, not {first}")
    texts = cut_texts(checkpoint.tokenizer, corpus, args.max_texts)
    weights = load_weights(checkpoint.merged(), "auto", uniform=True)  # the bytes that a progress file names
    say(f"Fitting layers {first} to {last} on {len(texts)} texts. If it stops, the same command resumes.")

    progress_file = output.with_name(output.name + ".partial")
    fit = Fit(checkpoint.architecture, weights, texts, first, progress_file)
    with tqdm(total=fit.total, initial=fit.done, unit="pass", smoothing=0.05, mininterval=1) as bar:
        matrices = fit.run(bar.update)
    _new_file(output)  # again, days later. The progress file keeps the fit
    write_lens(output, matrices, checkpoint, ModelSettings(model=args.model).served_name, len(texts))
    progress_file.unlink()
    say(f"Wrote {output}. Serve it with --lens.")


def run_import(args: argparse.Namespace) -> None:
    output = _new_file(args.output)
    source = args.source or published_source(args.model)
    if not source:
        raise UsageError(f"no published lens is known for {args.model}: name its .pt file, or use `lens fit`")
    path = fetch_lens(source)
    lens = read_published(path)
    checkpoint = open_checkpoint(fetch(args.model))
    check_shapes({layer: matrix.shape for layer, matrix in lens.matrices.items()}, checkpoint, path)
    write_lens(output, lens.matrices, checkpoint, ModelSettings(model=args.model).served_name, lens.texts)
    say(f"Wrote {output}: {len(lens.matrices)} layers, fitted on {lens.texts} texts. Serve it with --lens.")


def _new_file(path: Path) -> Path:
    """A lens may have taken days to fit."""
    if path.exists():
        raise UsageError(f"{path} exists already: choose another -o, or delete it")
    return path
