"""The models that Ollama has on this machine. Nothing is downloaded."""

import os
from pathlib import Path

from gemma_engine.errors import ModelError

SCHEME = "ollama:"

_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and its Linux service's


def find_manifest(name: str) -> Path:
    """`name` is as `ollama list` shows it: [[HOST/]OWNER/]MODEL[:TAG]."""
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(each).expanduser() for each in ([chosen] if chosen else _STORES)]
    manifests = {
        _listed_name(path): path for store in reversed(stores) for path in store.glob("manifests/*/*/*/*")
    }
    wanted = (name if ":" in name.rpartition("/")[2] else f"{name}:latest").lower()
    for listed, path in manifests.items():
        if wanted in (listed.lower(), f"{'/'.join(path.parts[-4:-1])}:{path.name}".lower()):
            return path.absolute()
    if manifests:
        raise ModelError(
            f"Ollama has no {name} here. Run `ollama pull {name}`, "
            f"or choose among: {', '.join(sorted(manifests))}"
        )
    raise ModelError(
        f"No models of Ollama's can be read in {' or '.join(map(str, stores))}. "
        f"Run `ollama pull {name}`, or set OLLAMA_MODELS to their folder and check its permissions."
    )


def _listed_name(manifest: Path) -> str:
    host, owner, model, tag = manifest.parts[-4:]
    if host.endswith("ollama.ai"):
        return f"{owner}/{model}:{tag}".removeprefix("library/")
    return f"{host}/{owner}/{model}:{tag}"
