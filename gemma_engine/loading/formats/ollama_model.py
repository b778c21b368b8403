"""Models in Ollama's store: a manifest that names a GGUF file, and what its Modelfile added."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats import go_template
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.defaults import from_modelfile
from gemma_engine.loading.formats.gguf_adapter import open_gguf_adapter
from gemma_engine.loading.formats.gguf_model import open_gguf
from gemma_engine.loading.formats.gguf_tower import open_mmproj
from gemma_engine.loading.formats.hf_config import read_json
from gemma_engine.text import Message
from gemma_engine.text.chat import Preamble


def is_manifest(path: Path) -> bool:
    return path.parts[-5:-4] in (("manifests",), ("manifests-v2",)) and path.is_file()


def open_ollama(manifest: Path) -> Checkpoint:
    layers = _read_layers(manifest)
    blobs = dict(layers)
    if "model" not in blobs:
        raise ModelError(f"{manifest} names no GGUF file: it is a cloud or MLX model. Pull another tag.")
    model = open_gguf(blobs["model"])
    if "projector" in blobs:
        model = replace(model, open_tower=partial(open_mmproj, blobs["projector"], model.config))
    if "draft" in blobs:
        model = replace(model, find_drafter=lambda: blobs["draft"])
    for kind, blob in layers:
        if kind == "adapter":
            if model.loras:
                raise ModelError(f"{manifest} has several adapters, which is not supported.")
            model = open_gguf_adapter(blob, model)
    before_modelfile = model  # which keeps the tokenizer, should the next steps build it
    if "template" in blobs:
        _check_template(manifest, blobs, model)
    if "params" in blobs:
        model = _with_parameters(model, read_json(blobs["params"]))
    preamble = _read_preamble(blobs)
    return replace(
        model, source=str(manifest), load_tokenizer=lambda: before_modelfile.tokenizer.with_preamble(preamble)
    )


def blobs_of(manifest: Path) -> list[Path]:
    """All that `open_ollama` reads besides the manifest."""
    others = read_json(manifest).get("manifests") or ()
    listed = (blob for entry in others if (blob := _blob(manifest, entry)).exists())
    return list(dict.fromkeys([*listed, *(blob for _, blob in _read_layers(manifest))]))


def _blob(manifest: Path, entry: dict[str, Any]) -> Path:
    return manifest.parents[4] / "blobs" / entry["digest"].replace(":", "-")


def _read_layers(manifest: Path) -> list[tuple[str, Path]]:
    """The kind and the file of each. A tag may list a manifest for each runner, of which one was pulled."""
    blob = partial(_blob, manifest)
    contents = read_json(manifest)
    ggufs = [each for each in contents.get("manifests") or () if each.get("format") == "gguf"]
    ggufs.sort(key=lambda each: (not blob(each).exists(), each.get("runner") != "llamacpp"))
    if ggufs and blob(ggufs[0]).exists():
        contents = read_json(blob(ggufs[0]))
    return [(layer["mediaType"].rpartition(".")[2], blob(layer)) for layer in contents.get("layers") or ()]


def _check_template(manifest: Path, blobs: dict[str, Path], model: Checkpoint) -> None:
    if model.embedder or not model.tokenizer.chat_format:
        return
    if difference := go_template.difference(blobs["template"].read_text("utf-8"), model.tokenizer):
        raise ModelError(
            f"The TEMPLATE of {manifest} {difference}, unlike the chat format of its GGUF file, and Go's "
            "templates are not run here. To use the file's format, `ollama create` the model again with "
            f'TEMPLATE "{{{{ .Prompt }}}}", or leave the whole Modelfile out with --model {blobs["model"]}. '
            "To keep the TEMPLATE, write it in Jinja, and put it into a copy of that file with "
            "`gguf-new-metadata --chat-template-file`."
        )


def _with_parameters(model: Checkpoint, parameters: dict[str, Any]) -> Checkpoint:
    """A stop string that spells a special token becomes a stop token, which also ends a thought."""
    tokens = set()
    strings = []
    for stop in parameters.get("stop") or ():
        token = model.tokenizer.token_id(stop)
        if token is not None and token in model.tokenizer.special_tokens:
            tokens.add(token)
        else:
            strings.append(stop)
    defaults = replace(from_modelfile(model.defaults, parameters), stop=tuple(strings))
    return replace(model, defaults=defaults, stop_tokens=model.stop_tokens | tokens)


def _read_preamble(blobs: dict[str, Path]) -> Preamble:
    system = blobs["system"].read_text("utf-8") if "system" in blobs else ""
    messages = json.loads(blobs["messages"].read_bytes()) if "messages" in blobs else ()
    return Preamble(system, tuple(Message(each["role"], each["content"]) for each in messages))
