"""Write adapters.json with PEFT: the logprobs of each base's golden tokens under each tiny adapter.

pip install torch transformers peft sentencepiece gguf
python -m tests.goldens.write_adapters
"""

import json
import tempfile
from pathlib import Path

import torch
from peft import PeftModel

from tests.goldens import FOLDER
from tests.goldens.write_goldens import load, score
from tests.tiny_adapters import ADAPTERS, write_tiny_adapter
from tests.tiny_models import write_tiny_model

TOKENS = 80


@torch.no_grad()
def main():
    goldens = {}
    for name, (base_name, _) in ADAPTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            base = write_tiny_model(base_name, Path(folder, "base"))
            model = PeftModel.from_pretrained(load(base), write_tiny_adapter(name, Path(folder, name), base))
        tokens = json.loads((FOLDER / f"{base_name}.json").read_text())["tokens"][:TOKENS]
        goldens[name] = {"tokens": tokens, "logprobs": [round(value, 5) for value in score(model, tokens)]}
    (FOLDER / "adapters.json").write_text(json.dumps(goldens, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
