"""What float32 transformers computes, as written by write_goldens.py."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent


def load_golden(name):
    """A dict with these keys:

    tokens                 a prompt, starting with the model's BOS if it has one
    logprobs               of tokens[1:]
    greedy                 the 16 tokens that continue tokens[:greedy_prompt_length], stop tokens ignored
    greedy_prompt_length
    greedy_margin          the least lead, in nats, of any of those 16 over its runner-up
    """
    return json.loads((FOLDER / f"{name}.json").read_text())
