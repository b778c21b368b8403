"""The models that Ollama has on this machine. Nothing is downloaded."""

import os
from pathlib import Path

from gemma_engine.errors import ModelError

SCHEME = "ollama:"

_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and its Linux service's


def all_manifests() -> dict[str, Path]:
    """By the names that `ollama list` shows."""
    # The last of a name counts. Since 0.40, Ollama keeps its tags in the second, and may leave a stale copy.
    folders = [store / name for store in reversed(_stores()) for name in ("manifests", "manifests-v2")]
    paths = (path for folder in folders for path in folder.glob("*/*/*/*") if path.is_file())
    return {_listed_name(path): path for path in paths}


def find_manifest(name: str) -> Path:
    """`name` is as `ollama list` shows it: [[HOST/]OWNER/]MODEL[:TAG]."""
    manifests = all_manifests()
    wanted = (name if ":" in name.rpartition("/")[2] else f"{name}:latest").lower()
    for listed, path in manifests.items():
        if listed.lower() == _without_defaults(wanted):
            return path.absolute()
    if manifests:
        raise ModelError(
            f"Ollama has no {name} here. Run `ollama pull {name}`, "
            f"or choose among: {', '.join(sorted(manifests))}"
        )
    raise ModelError(
        f"No models of Ollama's can be read in {' or '.join(map(str, _stores()))}. "
        f"Run `ollama pull {name}`, or set OLLAMA_MODELS to their folder and check its permissions."
    )


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [Path(each).expanduser() for each in ([chosen] if chosen else _STORES)]


def _listed_name(manifest: Path) -> str:
    host, owner, model, tag = manifest.parts[-4:]
    return _without_defaults(f"{host}/{owner}/{model}:{tag}")


def _without_defaults(name: str) -> str:
    return name.removeprefix("registry.ollama.ai/").removeprefix("ollama.com/").removeprefix("library/")
