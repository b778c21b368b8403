"""Write what transformers gives for Gemma 4's assistant, and for rows of its Jacobians.

python -m tests.goldens.write_gemma4
"""

import json
import tempfile

import torch

from tests.goldens import FOLDER, load_golden
from tests.goldens.write_goldens import load
from tests.tiny_models import ASSISTANT, GEMMA4_MODELS, write_tiny_model

TARGET, GUESSES = "gemma-e2b-like", 4
LENGTHS = (5, 31, 32, 33, 48, 120)  # of prompts, about the edge of the window


def causal_window(assistant, arguments, options):
    """That loop's mask reaches two keys further back than the newest token's own window does."""
    states, kept = options["shared_kv_states"], assistant.config.text_config.sliding_window - 1
    local = tuple(part[:, :, -kept:] for part in states["sliding_attention"])
    return arguments, options | {"shared_kv_states": states | {"sliding_attention": local}}


@torch.no_grad()
def guesses(target, assistant, prompt):
    """Of the tokens after the first that the target draws, as transformers' own loop makes them."""
    calls = []
    hook = assistant.register_forward_hook(lambda _, __, output: calls.append(output.logits[0, -1]))
    window = assistant.register_forward_pre_hook(causal_window, with_kwargs=True)
    assistant.generation_config.num_assistant_tokens = GUESSES
    target.generate(
        torch.tensor([prompt]),
        assistant_model=assistant,
        do_sample=False,
        max_new_tokens=GUESSES + 3,
        eos_token_id=0,
    )
    hook.remove()
    window.remove()
    best = torch.stack(calls[:GUESSES]).max(dim=1)
    return {"tokens": best.indices.tolist(), "logits": [round(value, 4) for value in best.values.tolist()]}


def jacobian_row(model, tokens):
    """Of the last layer's first output by the first layer's outputs, from position 16 to the last but one."""
    outputs = []
    for layer in model.get_decoder().layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    model(torch.tensor([tokens]), use_cache=False)
    (gradient,) = torch.autograd.grad(outputs[-1][0, 16:-1, 0].sum(), outputs[0])
    return [round(value, 5) for value in gradient[0, 16:-1].mean(dim=0).tolist()]


def main():
    with tempfile.TemporaryDirectory() as folder:
        models = {
            name: load(write_tiny_model(name, f"{folder}/{name}")) for name in (*GEMMA4_MODELS, ASSISTANT)
        }
    tokens = load_golden(TARGET)["tokens"]
    rows = {name: jacobian_row(models[name], tokens[:64]) for name in GEMMA4_MODELS}
    target = models[TARGET]
    assistant = models[ASSISTANT]
    golden = {
        "guesses": {length: guesses(target, assistant, tokens[:length]) for length in LENGTHS},
        "jacobian_rows": rows,
    }
    (FOLDER / "gemma4.json").write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
