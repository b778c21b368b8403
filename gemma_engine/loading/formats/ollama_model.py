"""Models in Ollama's store: a manifest that names a GGUF file, and what its Modelfile added."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.gguf_adapter import open_gguf_adapter
from gemma_engine.loading.formats.gguf_model import open_gguf
from gemma_engine.loading.formats.gguf_tower import open_mmproj
from gemma_engine.loading.formats.hf_config import read_json
from gemma_engine.text import ChatOptions, Message, Tokenizer
from gemma_engine.text.chat import ChatFormat

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WithSystemMessage:
    """For conversations that start with none of their own."""

    format: ChatFormat
    text: str

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        default = [] if messages[0].role == "system" else [Message("system", self.text)]
        return self.format.render([*default, *messages], options)


def is_manifest(path: Path) -> bool:
    return path.parts[-5:-4] == ("manifests",) and path.is_file()


def open_ollama(manifest: Path) -> Checkpoint:
    layers = [
        (
            layer["mediaType"].rpartition(".")[2],
            manifest.parents[4] / "blobs" / layer["digest"].replace(":", "-"),
        )
        for layer in read_json(manifest).get("layers") or ()
    ]
    blobs = dict(layers)
    if "model" not in blobs:
        raise ModelError(f"{manifest} names no GGUF file: it is a cloud or MLX model. Pull another tag.")
    if "messages" in blobs:
        logger.warning("The MESSAGE lines of %s are not applied. Send them with each chat.", manifest)
    model = open_gguf(blobs["model"])
    if "projector" in blobs:
        model = replace(model, open_tower=partial(open_mmproj, blobs["projector"], model.config))
    for kind, blob in layers:
        if kind == "adapter":
            if model.loras:
                raise ModelError(f"{manifest} has several adapters, which is not supported.")
            model = open_gguf_adapter(blob, model)
    parameters = read_json(blobs["params"]) if "params" in blobs else {}
    template, system = (
        blobs[kind].read_text("utf-8") if kind in blobs else "" for kind in ("template", "system")
    )
    sampling = {key: parameters[key] for key in ("temperature", "top_k", "top_p") if key in parameters}
    if "top_k" in sampling:
        sampling["top_k"] = max(0, sampling["top_k"])
    return replace(
        model,
        source=str(manifest),
        sampling=replace(model.sampling, **sampling),
        stop_tokens=model.stop_tokens | _stop_tokens(model, parameters.get("stop", ())),
        load_tokenizer=lambda: _with_modelfile(model.tokenizer, template, system),
    )


def _stop_tokens(model: Checkpoint, stops: Sequence[str]) -> set[int]:
    tokens = {
        stop: token
        for stop in stops
        if (token := model.tokenizer.token_id(stop)) in model.tokenizer.special_tokens
    }
    if others := [stop for stop in stops if stop not in tokens]:
        logger.warning("The model's stop strings %s are not applied. Send them as `stop`.", others)
    return set(tokens.values())


def _with_modelfile(tokenizer: Tokenizer, template: str, system: str) -> Tokenizer:
    """Its TEMPLATE is in Go's language, so it is only compared with the one that is used."""
    if not tokenizer.chat_format:
        return tokenizer
    markers = tokenizer.special_tokens.intersection(tokenizer.encode_chat([Message("user", "?")])) - {
        tokenizer.bos_token
    }
    if template not in ("", "{{ .Prompt }}") and any(
        tokenizer.decode([each]) not in template for each in markers
    ):
        logger.warning(
            "The model's TEMPLATE is not applied: chats have the format of its GGUF file or its family."
        )
    return tokenizer.with_format(WithSystemMessage(tokenizer.chat_format, system)) if system else tokenizer
