"""`gemma-serve audit`: prove, with syft-restrict, that a model's definition only does arithmetic."""

import argparse
import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

from gemma_engine.models import FAMILIES
from serve_app.cli.console import UsageError

FAMILY = "gemma3"
_BLOCKS = (
    *("add_residual", "attention", "gated_mlp", "linear", "outputs_only", "rms_norm"),
    *("attention_weights", "gated_mlp_weights", "head_norm_weights", "norm_weights"),
)
# Exact names, and none of JAX's: "jax.*" would admit callbacks, and with them anything.
POLICY = {
    "allow_functions": [f"gemma_engine.layers.{name}" for name in _BLOCKS],
    "allow_operators": ["arithmetic", "indexing"],
}
_OUTSIDE = """\
The certificate covers only the private lines. These lie outside it, and are for you to read:
  gemma_engine/layers            the allowed functions, and the decoder that embeds tokens and runs each layer
  gemma_engine/ops and kernels   the arithmetic itself, in JAX and C++
  the rest of the service        loading, the towers, tokenizing, sampling and HTTP
  and the public lines of the file:"""


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("audit", help="prove that the model's definition only does arithmetic")
    parser.set_defaults(run=run)
    parser.add_argument(
        "file", nargs="?", type=Path, help="another definition (default: Gemma 3's, as served)"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write a copy with its private lines obfuscated"
    )


def run(args: argparse.Namespace) -> None:
    try:
        import syft_restrict
    except ImportError:
        raise UsageError("the audit needs an extra: pip install 'gemma-serve[audit]'") from None
    served: list[Any] = [] if args.file else [FAMILIES[FAMILY].forward, FAMILIES[FAMILY].layer_weights]
    path = args.file or Path(inspect.getfile(served[0]))
    try:
        with tempfile.TemporaryDirectory() as folder:
            result = syft_restrict.run(path, **POLICY, out=(copy := Path(folder, "copy.py")), strict=False)
            if not result.ok:
                faults = "".join(f"\n  line {each.line}: {each.message}" for each in result.violations)
                raise UsageError(f"{path} fails the audit:{faults}")
            private = {
                line
                for first, last in result.certificate["private_ranges"]
                for line in range(first, last + 1)
            }
            for function in served:
                lines, first = inspect.getsourcelines(function)
                if Path(inspect.getfile(function)) != path or not private >= set(
                    range(first, first + len(lines))
                ):
                    raise UsageError(
                        f"{function.__name__} is served, but is not among the private lines of {path}"
                    )
            if args.output:
                with args.output.open("x") as file:
                    file.write(copy.read_text())
    except (OSError, SyntaxError, UnicodeError, syft_restrict.RestrictError) as error:
        raise UsageError(f"cannot audit {path}: {error}") from None
    print(f"{path} passes.")
    print(json.dumps({"certificate": result.certificate, "policy": POLICY}, indent=2))
    print(_OUTSIDE)
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if line.strip() and number not in private:
            print(f"  {number:>5}  {line if line.isprintable() else ascii(line)}")
