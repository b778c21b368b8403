"""Tiny BERTs and XLM-RoBERTas, as embedders and cross-encoders, and the trained ones that tests download.

tests/goldens/encoders.json holds what sentence-transformers computes: after any change here, write it again.
"""

import json
from string import ascii_lowercase, digits, punctuation

import gguf
import numpy as np

from tests.conversions import hf_tensors
from tests.tiny_models import write_bf16_safetensors

TINY_EMBEDDERS = ("bert", "xlm-roberta")
TINY_RERANKERS = ("bert-reranker", "xlm-roberta-reranker")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TRAINED_EMBEDDERS = (MINILM, "intfloat/e5-small-v2")
TRAINED_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "Which planet is known as the red one?"
PASSAGES = (
    "Mars looks red because the iron in its soil has rusted.",
    "Venus is the hottest planet, though Mercury is nearer the Sun.",
    "Jupiter has a great red spot,\n\n   a storm that is wider than the Earth.",
    "The invoice for café Zoë (東京) comes to $1,234.50.",
    "a",
    "Nobody has stood on the fourth planet. " * 90,  # which every one of them must cut
)

WIDTH, FFN, LAYERS, HEADS, POSITIONS = 64, 96, 3, 2, 130
_LETTERS = [*ascii_lowercase, *digits]
_WORDS = ["the", "red", "planet", "is"]
_BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_XLMR_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
_WORD_PIECES = [*_BERT_SPECIALS, *punctuation, *_LETTERS, *_WORDS, *(f"##{each}" for each in _LETTERS)]
_UNIGRAMS = [*_XLMR_SPECIALS, "\u2581", *_LETTERS, *"MVJ.,?", *(f"\u2581{each}" for each in _WORDS), "<mask>"]


def write_tiny_encoder(name, folder):
    """The BERT pools its first token, and is told to lower its text's case, as BGE is."""
    is_bert, ranks = name.startswith("bert"), name in TINY_RERANKERS
    tokenizer = _word_piece_tokenizer() if is_bert else _unigram_tokenizer()
    kind = "Bert" if is_bert else "XLMRoberta"
    config = {
        "architectures": [kind + ("ForSequenceClassification" if ranks else "Model")],
        "model_type": name.removesuffix("-reranker"),
        "vocab_size": len(tokenizer["model"]["vocab"]),
        "hidden_size": WIDTH,
        "intermediate_size": FFN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": POSITIONS,
        "type_vocab_size": 2 if is_bert else 1,
        "pad_token_id": 0 if is_bert else 1,
        "layer_norm_eps": 1e-12 if is_bert else 1e-5,
    }
    files = {
        "config.json": config | ({"id2label": {"0": "LABEL_0"}} if ranks else {}),
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"tokenizer_class": f"{kind}Tokenizer", "model_max_length": 128},
    }
    if not ranks:
        modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        files["modules.json"] = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{module}"}
            for index, (path, module) in enumerate(modules.items())
        ]
        files["sentence_bert_config.json"] = {"max_seq_length": 128, "do_lower_case": is_bert}
        pooling = "cls" if is_bert else "mean"
        files["1_Pooling/config.json"] = {"word_embedding_dimension": WIDTH, "pooling_mode": pooling}
    for file, content in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    write_bf16_safetensors(folder / "model.safetensors", _tensors(config, is_bert, ranks))
    return folder


def _tensors(config, is_bert, ranks):
    random = np.random.RandomState(2 * is_bert + ranks)

    def biased(name, *shape, size=1.0):
        weight = (
            random.normal(0, size / shape[1] ** 0.5, shape) if shape[1:] else random.uniform(0.5, 1.5, shape)
        )
        return {f"{name}.weight": weight, f"{name}.bias": random.normal(0, 0.1, shape[0])}

    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    tensors = {
        f"embeddings.{table}_embeddings.weight": random.normal(0, 1, (config[rows], WIDTH))
        for table, rows in tables.items()
    }
    tensors |= biased("embeddings.LayerNorm", WIDTH)
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        for part in ("query", "key", "value"):
            tensors |= biased(f"{layer}.attention.self.{part}", WIDTH, WIDTH, size=1.4)
        for part, inputs in (("attention.output", WIDTH), ("output", FFN)):
            tensors |= biased(f"{layer}.{part}.dense", WIDTH, inputs) | biased(
                f"{layer}.{part}.LayerNorm", WIDTH
            )
        tensors |= biased(f"{layer}.intermediate.dense", FFN, WIDTH)
    if is_bert or not ranks:
        tensors |= biased("pooler.dense", WIDTH, WIDTH)
    if not ranks:
        return tensors
    tensors = {f"{'bert' if is_bert else 'roberta'}.{name}": each for name, each in tensors.items()}
    if is_bert:
        return tensors | biased("classifier", 1, WIDTH, size=3)
    return (
        tensors | biased("classifier.dense", WIDTH, WIDTH) | biased("classifier.out_proj", 1, WIDTH, size=3)
    )


def _added(pieces, specials):
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": pieces.index(piece), "content": piece, "special": True, **exact} for piece in specials]


def _word_piece_tokenizer():
    def part(name, type_id):
        return {"Sequence" if len(name) == 1 else "SpecialToken": {"id": name, "type_id": type_id}}

    single = [part(name, 0) for name in ("[CLS]", "A", "[SEP]")]
    ends = {
        name: {"id": name, "ids": [_WORD_PIECES.index(name)], "tokens": [name]} for name in ("[CLS]", "[SEP]")
    }
    return {
        "version": "1.0",
        "added_tokens": _added(_WORD_PIECES, _BERT_SPECIALS),
        "normalizer": {"type": "BertNormalizer", "strip_accents": None}
        | dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "TemplateProcessing", "special_tokens": ends}
        | {"single": single, "pair": [*single, part("B", 1), part("[SEP]", 1)]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": {piece: token for token, piece in enumerate(_WORD_PIECES)}}
        | {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    }


def _unigram_tokenizer():
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always", "split": True}
    return {
        "version": "1.0",
        "added_tokens": _added(_UNIGRAMS, [*_XLMR_SPECIALS, "<mask>"]),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}
        | {"trim_offsets": True, "add_prefix_space": True},
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -3.0] for piece in _UNIGRAMS]},
    }


def write_encoder_gguf(name, folder, path):
    """With the keys and tensors that llama.cpp's converter writes, which drops every pooler."""
    is_bert = name.startswith("bert")
    skipped = 0 if is_bert else 2
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(LAYERS)
    writer.add_context_length(128)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FFN)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-12 if is_bert else 1e-5)
    writer.add_causal_attention(False)
    if name in TINY_EMBEDDERS:
        writer.add_pooling_type(gguf.PoolingType.CLS if is_bert else gguf.PoolingType.MEAN)
    writer.add_token_type_count(2 if is_bert else 1)
    (_add_word_pieces if is_bert else _add_unigrams)(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, LAYERS)
    for stored, values in hf_tensors(folder).items():
        stored = stored.removeprefix("bert.").removeprefix("roberta.")
        if "position" in stored:
            values = values[skipped:][:128]
        if stored in ("classifier.weight", "classifier.bias"):
            stored = stored.replace(".", ".out_proj.")
        if "pooler" not in stored:
            writer.add_tensor(
                names.get_name(stored, try_suffixes=[".weight", ".bias"]), np.atleast_1d(values.squeeze())
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_word_pieces(writer):
    words = [piece[2:] if piece.startswith("##") else f"\u2581{piece}" for piece in _WORD_PIECES[5:]]
    writer.add_tokenizer_model("bert")
    writer.add_token_list([*_BERT_SPECIALS, *words])
    writer.add_token_types([gguf.TokenType.CONTROL] * 5 + [gguf.TokenType.NORMAL] * len(words))
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_sep_token_id(3)


def _add_unigrams(writer):
    kinds = [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.UNKNOWN]
    writer.add_tokenizer_model("t5")
    writer.add_token_list(_UNIGRAMS)
    writer.add_token_scores([-3.0] * len(_UNIGRAMS))
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(_UNIGRAMS) - 4))
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
