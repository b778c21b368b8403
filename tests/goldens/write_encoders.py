"""Write encoders.json with sentence-transformers: each embedder's vectors, and each cross-encoder's logits.

pip install sentence-transformers gguf ml_dtypes
python -m tests.goldens.write_encoders
"""

import json
import tempfile
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests import tiny_encoders as encoders
from tests.goldens import FOLDER

SETTINGS = {"dtype": "float32", "attn_implementation": "eager"}


def vectors(source):
    return SentenceTransformer(source, model_kwargs=SETTINGS).encode([encoders.QUERY, *encoders.PASSAGES])


def logits(source):
    pairs = [(encoders.QUERY, passage) for passage in encoders.PASSAGES]
    return CrossEncoder(source, model_kwargs=SETTINGS).predict(pairs, activation_fn=torch.nn.Identity())


def main():
    goldens = {name: vectors(name) for name in encoders.TRAINED_EMBEDDERS}
    goldens[encoders.TRAINED_RERANKER] = logits(encoders.TRAINED_RERANKER)
    for name in (*encoders.TINY_EMBEDDERS, *encoders.TINY_RERANKERS):
        with tempfile.TemporaryDirectory() as folder:
            compute = vectors if name in encoders.TINY_EMBEDDERS else logits
            goldens[name] = compute(str(encoders.write_tiny_encoder(name, Path(folder))))
    rounded = {name: each.astype(float).round(5).tolist() for name, each in goldens.items()}
    (FOLDER / "encoders.json").write_text(json.dumps(rounded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
