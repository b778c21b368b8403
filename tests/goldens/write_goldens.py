"""Write the goldens with transformers, in float32 and with eager attention.

    pip install torch transformers sentencepiece gguf
    GEMMA_SERVE_TEST_MODELS=FOLDER python -m tests.goldens.write_goldens [NAME ...]

It uses nothing of gemma_engine, so that the two cannot share a mistake.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from sentencepiece import SentencePieceProcessor
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.goldens import FOLDER
from tests.tiny_models import SPECIAL_TOKENS, TINY_MODELS, TOKENIZER_CONFIGS, write_tiny_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GEMMAS = ("gemma-3-270m", "gemma-3-270m-q8_0", "gemma-3-270m-q4_0", "gemma-3-270m-q4_k_m")
SOFT = "gemma-26b-like-soft"  # for quantised experts, whose rounding sharp attention would magnify
TEXT = (FOLDER / "text.txt").read_text("utf-8")
GREEDY_TOKENS = 16
CLEAR_MARGIN = 0.1  # nats; with less, rounding alone may change a greedy token
CLEAR_ROUTE = 0.02  # in a router's logits; with less, rounding alone may change an expert


def load(source):
    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = [key for key in report["missing_keys"] if "vision_tower" not in key]
    assert not missing, f"transformers made up these weights: {missing}"
    return model


def replace_weights(model, file):
    """Give a Gemma model the exact values that a GGUF file holds."""
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, model.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, parameter in model.named_parameters():
        tensor = tensors.pop(gguf_names.get_name(name, try_suffixes=(".weight",)))
        values = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        parameter.copy_(values - 1 if name.endswith("norm.weight") else values)
    assert not tensors, f"unused tensors: {list(tensors)}"


def prepare(name):
    """The model, the tokens to score, and the prompt lengths to try for the greedy reply."""
    is_soft = name == SOFT
    name = name.removesuffix("-soft")
    if name in TINY_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model = load(write_tiny_model(name, folder, is_soft=is_soft))
        # Random weights know no language, and random ids reach more of the vocabulary than bytes would.
        size = model.config.get_text_config().vocab_size
        bos = [
            k for k, piece in SPECIAL_TOKENS[name].items() if piece == TOKENIZER_CONFIGS[name]["bos_token"]
        ]
        tokens = [*bos, size - 1, *np.random.RandomState(0).permutation(size - 1).tolist()]
        return model, with_clear_routes(model, tokens[:200]), range(50, 180)
    if name == "smollm2":
        # AutoTokenizer would drop the rule in this model's tokenizer.json that splits off digits.
        tokens = PreTrainedTokenizerFast.from_pretrained(SMOLLM2).encode(TEXT)
        return load(SMOLLM2), tokens[:1200], range(100, 112)
    models = Path(os.environ["GEMMA_SERVE_TEST_MODELS"])
    folder = models / "gemma-3-270m-hf"
    model = load(folder)
    if name != "gemma-3-270m":
        replace_weights(model, models / f"{name}.gguf")
    tokens = SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXT, add_bos=True)
    return model, tokens[:1600], range(500, 510, 2)  # these replies cross the edge of the window


def with_clear_routes(model, tokens):
    """The tokens, with another in the place of each for which some layer's choice of experts is close."""
    routers = [module for name, module in model.named_modules() if name.endswith("router.proj")]
    if not routers:
        return tokens
    config = model.config.get_text_config()
    leads = []

    def record(_module, _inputs, logits):
        best = logits.reshape(len(tokens), -1).topk(config.top_k_experts + 1).values
        leads.append(best[:, -2] - best[:, -1])

    hooks = [router.register_forward_hook(record) for router in routers]
    tokens = list(tokens)
    random = np.random.RandomState(0)
    while True:
        leads.clear()
        model(torch.tensor([tokens]), use_cache=False)
        is_close = (torch.stack(leads) < CLEAR_ROUTE).any(dim=0).tolist()
        is_close[0] = False  # BOS stays
        if not any(is_close):
            break
        tokens[is_close.index(True)] = random.randint(config.vocab_size)  # the first, as it affects the rest
    for hook in hooks:
        hook.remove()
    return tokens


def score(model, tokens):
    logits = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return [row.double().log_softmax(0)[token].item() for row, token in zip(logits, tokens[1:], strict=True)]


def continue_greedily(model, prompt):
    reply, margins, cache = [], [], None
    for _ in range(GREEDY_TOKENS):
        output = model(torch.tensor([reply[-1:] or prompt]), past_key_values=cache, logits_to_keep=1)
        cache, best = output.past_key_values, output.logits[0, -1].topk(2)
        reply.append(best.indices[0].item())
        margins.append((best.values[0] - best.values[1]).item())
    return {"greedy": reply, "greedy_prompt_length": len(prompt), "greedy_margin": round(min(margins), 4)}


def clearest_reply(model, tokens, lengths):
    """The first varied reply that has no near tie, or else the one that comes closest."""
    replies = []
    for length in lengths:
        reply = continue_greedily(model, tokens[:length])
        if len(set(reply["greedy"])) >= GREEDY_TOKENS // 2:
            replies.append(reply)
            if reply["greedy_margin"] >= CLEAR_MARGIN:
                break
    return max(replies, key=lambda reply: reply["greedy_margin"])


@torch.no_grad()
def main():
    for name in sys.argv[1:] or (*TINY_MODELS, SOFT, "smollm2", *GEMMAS):
        model, tokens, lengths = prepare(name)
        logprobs = [round(value, 5) for value in score(model, tokens)]
        golden = {"tokens": tokens, "logprobs": logprobs, **clearest_reply(model, tokens, lengths)}
        (FOLDER / f"{name}.json").write_text(json.dumps(golden, separators=(",", ":")) + "\n")
        print(f"{name}: mean logprob {np.mean(logprobs):.4f}, greedy margin {golden['greedy_margin']}")


if __name__ == "__main__":
    main()
