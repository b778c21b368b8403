"""The models of sentence-transformers: an embedder with the modules that follow it, or a cross-encoder."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Literal

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint, Dense, pooled_width
from gemma_engine.loading.formats.hf_config import read_config, read_json
from gemma_engine.loading.formats.hf_model import hf_checkpoint
from gemma_engine.loading.formats.hf_weights import SINGLE_FILE, read_safetensors, read_weights
from gemma_engine.loading.formats.ranking_head import take_ranking_head
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.models import FAMILIES
from gemma_engine.text import Tokenizer
from gemma_engine.text.loading import folder_pairing, folder_template, trailing_token
from gemma_engine.types import Embedder, ModelConfig

MODULES = "modules.json"

_POOLINGS: dict[str, Literal["mean", "first", "last"]] = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "first"),
    "lasttoken": "last",
}


def read_modules(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each."""
    modules = json.loads((folder / MODULES).read_bytes()) if (folder / MODULES).is_file() else []
    return [(module["type"].rpartition(".")[2], folder / Path(module["path"]).name) for module in modules]


def is_embedder(folder: Path) -> bool:
    """A reranker has modules too, but pools nothing."""
    return any(kind == "Pooling" for kind, _ in read_modules(folder))


def is_cross_encoder(folder: Path) -> bool:
    architectures = read_json(folder / "config.json").get("architectures") or ()
    classifies = any(name.endswith("ForSequenceClassification") for name in architectures)
    return classifies and bool(FAMILIES[read_config(folder).family].ranking_head)


def open_cross_encoder(folder: Path) -> Checkpoint:
    config, stored, files = _read_model(folder)
    dense = take_ranking_head(folder, config, stored, "hf")
    pairing = folder_pairing(folder)
    if config.encoder and config.encoder.token_types == 1:
        pairing = replace(pairing, has_types=False)
    embedder = Embedder("first", 1, end_token=trailing_token(folder), pairing=pairing)
    return replace(_without_heads(folder, config, stored), files=files, embedder=embedder, dense=dense)


def open_embedder(folder: Path) -> Checkpoint:
    modules = read_modules(folder)
    kinds = [kind for kind, _ in modules]
    after_pooling = kinds[2:-1] if kinds[-1] == "Normalize" else kinds[2:]
    if kinds[:2] != ["Transformer", "Pooling"] or any(kind != "Dense" for kind in after_pooling):
        raise _unsupported(folder, f"the modules {', '.join(kinds)}")
    own, common = (
        read_json(folder / name, optional=True)
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    prompts = {name: text for name, text in (common.get("prompts") or {}).items() if text is not None}
    config, stored, files = _read_model(folder)
    decoder = replace(_without_heads(folder, config, stored), files=files)
    dense = tuple(_read_dense(path) for kind, path in modules if kind == "Dense")
    is_chat = "message" in (own.get("modality_config") or ())
    embedder = Embedder(
        pooling=_read_pooling(modules[1][1], has_prompts=any(prompts.values())),
        dimensions=pooled_width(decoder.config.width, dense),
        prompts=tuple(prompts.items()),
        default_prompt=prompts[name] if (name := common.get("default_prompt_name")) else "",
        end_token=trailing_token(folder),
        is_chat=is_chat,
        lowercases=bool(own.get("do_lower_case")),
    )
    processing = {key: value for key, value in (own.get("processing_kwargs") or {}).items() if value}
    variables = {"add_generation_prompt": False} | processing.pop("chat_template", {})
    if processing:
        raise _unsupported(folder, "processing_kwargs")

    def load_tokenizer() -> Tokenizer:
        if is_chat and (template := folder_template(folder)):
            return decoder.tokenizer.with_format(
                replace(template, variables={**template.variables, **variables})
            )
        return decoder.tokenizer

    return replace(decoder, embedder=embedder, dense=dense, load_tokenizer=load_tokenizer)


def _read_model(folder: Path) -> tuple[ModelConfig, dict[str, Tensor], dict[Path, str]]:
    """Its config, its tensors, and the stamps of their files."""
    config = read_config(folder)
    longest = (
        read_json(folder / "sentence_bert_config.json", optional=True).get("max_seq_length")
        or read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
        or config.context
    )
    config = replace(config, tied_head=True, context=int(min(config.context, longest)))
    return config, *read_weights(folder)


def _without_heads(folder: Path, config: ModelConfig, stored: dict[str, Tensor]) -> Checkpoint:
    family = FAMILIES[config.family]
    heads = family.tensor_names["head"].hf, *family.other_heads
    own = {name: tensor for name, tensor in stored.items() if not name.startswith(heads)}
    return hf_checkpoint(folder, config, own)


def _read_pooling(folder: Path, has_prompts: bool) -> Literal["mean", "first", "last"]:
    settings = read_json(folder / "config.json")
    older = [
        key.removeprefix("pooling_mode_")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    modes = settings.get("pooling_mode") or older
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise _unsupported(folder, f"{mode} pooling")
    if has_prompts and _POOLINGS[mode] != "last" and not settings.get("include_prompt", True):
        raise _unsupported(folder, "pooling that leaves out the prompt")
    return _POOLINGS[mode]


def _read_dense(folder: Path) -> Dense:
    settings = read_json(folder / "config.json")
    stored = read_safetensors([folder / SINGLE_FILE])
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Identity", "Tanh") or settings.get("use_residual"):
        raise _unsupported(folder, f"a dense layer with {activation} or a residual")
    return Dense(stored["linear.weight"], stored.get("linear.bias"), activation == "Tanh")


def _unsupported(folder: Path, feature: str) -> ModelError:
    return ModelError(
        f"{folder} uses {feature}, which is not supported. An embedding model may have mean, first-token "
        "or last-token pooling, and then dense layers."
    )
