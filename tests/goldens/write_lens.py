"""Writes lens.json and lens.pt with transformers and transformer-lens: python -m tests.goldens.write_lens

lens.pt is a Jacobian lens of a tiny random model, in the format of the published ones.
"""

import json
import os
import tempfile
from pathlib import Path

import torch
from sentencepiece import SentencePieceProcessor
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import JacobianLens

from tests.goldens import FOLDER, load_golden
from tests.goldens.write_goldens import load
from tests.tiny_models import write_tiny_model

PROMPT = "The Eiffel Tower stands in the city of"
FITTED_LAYERS = [
    4,
    10,
    11,
]  # with a global layer among them
EDITS = {  # kind, tokens, alpha; each at layers 4 and 10
    "steer": ("steer", [300], 0.3),
    "steer away, past the cap": ("steer", [300], -5),
    "ablate": ("ablate", [300], 1),
    "swap": ("swap", [300, 41], 2),
}


def watch(blocks, change=lambda layer, h: h):
    """Gathers each block's output, after `change`. Gives that list, and the hooks to remove."""
    outputs = []

    def hook(_module, _inputs, h):
        outputs.append(change(len(outputs), h))
        return outputs[-1]

    return outputs, [block.register_forward_hook(hook) for block in blocks]


def top(logits):
    probabilities, tokens = logits.softmax(-1).topk(5)
    return list(zip(tokens.tolist(), [round(p, 6) for p in probabilities.tolist()], strict=True))


@torch.no_grad()
def logit_lens_of_gemma():
    folder = Path(os.environ["GEMMA_SERVE_TEST_MODELS"]) / "gemma-3-270m-hf"
    model, pieces = load(folder), SentencePieceProcessor(str(folder / "tokenizer.model"))
    result = model(torch.tensor([pieces.encode(PROMPT, add_bos=True)]), output_hidden_states=True)
    # The first state is the embedding, and the last has been through the final norm.
    logits = [model.lm_head(model.model.norm(h[0])) for h in result.hidden_states[1:-1]] + [result.logits[0]]
    forms = [pieces.encode(s) for s in (" Paris", "Paris", " paris", "paris", " PARIS", "PARIS")]
    forms = [form[0] for form in forms if len(form) == 1]
    columns = [
        [{"top": top(row), "rank": int((row > row[forms].max()).sum())} for row in column]
        for column in torch.stack(logits, dim=1)[-3:]
    ]
    return {"prompt": PROMPT, "last_columns": columns}


def fit(folder, texts):
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu", dtype=torch.float32)
    bridge.to_tokens = lambda index: torch.tensor([texts[int(index)]])  # random weights know no language
    prompts = [str(index) for index in range(len(texts))]
    return JacobianLens.fit(bridge, prompts, corpus="random tokens", source_layers=FITTED_LAYERS)


@torch.no_grad()
def read_and_edit(model, jacobians, tokens):
    decoder = model.model.language_model
    head = model.lm_head.weight[:512]

    def run(*change):
        outputs, hooks = watch(decoder.layers, *change)
        logits = model(torch.tensor([tokens])).logits[0, :, :512]
        for hook in hooks:
            hook.remove()
        return outputs, logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()

    def editing(kind, words, alpha, uses_jacobian):
        def change(layer, h):
            if layer not in (4, 10):
                return h
            v = (1 + decoder.norm.weight) * (head[words] - head.mean(0))
            u = torch.nn.functional.normalize(v @ jacobians[layer] if uses_jacobian else v, dim=1)
            if kind == "steer":
                push = max(-1, min(1, alpha)) * h.norm(dim=-1, keepdim=True) * u[0]
                return torch.cat([h[:, :1], (h + push)[:, 1:]], dim=1)
            return h + alpha * (h @ u[0])[..., None] * (-u[0] if kind == "ablate" else u[1] - u[0])

        return change

    outputs, _ = run()
    column = [top(head @ decoder.norm(jacobians[n] @ outputs[n][0, -1])) for n in FITTED_LAYERS]
    edits = [
        {
            "name": name,
            "edit": edit,
            "jacobian": uses,
            "logprobs": [round(p, 4) for p in run(editing(*edit, uses))[1]],
        }
        for name, edit in EDITS.items()
        for uses in (False, True)
    ]
    return {"tokens": tokens, "jacobian_column": column, "edits": edits}


def main():
    tokens = load_golden("gemma-27b-like")["tokens"]
    texts = [tokens[:128], tokens[:1] + tokens[130:190]]
    with tempfile.TemporaryDirectory() as parent:
        folder = write_tiny_model("gemma-27b-like", parent)
        lens = fit(folder, texts)
        lens.save(str(FOLDER / "lens.pt"))
        tiny = read_and_edit(load(folder), lens.jacobians, tokens[:48])
    golden = {"gemma": logit_lens_of_gemma(), "fitted_texts": texts, "tiny": tiny}
    (FOLDER / "lens.json").write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
