"""Write adapters.json with PEFT: the logprobs of each base's golden tokens under each tiny adapter.

pip install torch transformers peft sentencepiece gguf ml_dtypes
python -m tests.goldens.write_adapters
"""

import json
import tempfile
from pathlib import Path

import torch
from peft import PeftModel

from tests.goldens import FOLDER
from tests.goldens.write_goldens import load, score, with_clear_routes
from tests.tiny_adapters import ADAPTERS, write_tiny_adapter
from tests.tiny_hybrid import write_hybrid
from tests.tiny_models import GEMMA4_MODELS, write_tiny_model

TOKENS = 80


def write_base(name, folder):
    return write_hybrid(folder) if name == "hybrid" else write_tiny_model(name, folder)


def round_updates(model):
    """To float16, as the engine keeps them. On a sensitive model, that would be most of the error."""
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.copy_(parameter.half())


@torch.no_grad()
def main():
    goldens = {}
    for name, (base_name, _) in ADAPTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            base = write_base(base_name, Path(folder, "base"))
            adapter = write_tiny_adapter(name, Path(folder, name), base)
            model = PeftModel.from_pretrained(load(base), adapter)
        if base_name in (*GEMMA4_MODELS, "hybrid"):
            round_updates(model)
        tokens = json.loads((FOLDER / f"{base_name}.json").read_text())["tokens"][:TOKENS]
        tokens = with_clear_routes(model, tokens)
        goldens[name] = {"tokens": tokens, "logprobs": [round(value, 5) for value in score(model, tokens)]}
    (FOLDER / "adapters.json").write_text(json.dumps(goldens, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
