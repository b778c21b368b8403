"""Write embeddings.json with sentence-transformers: each tiny embedder's vectors of the texts, as queries.

pip install sentence-transformers gguf ml_dtypes
python -m tests.goldens.write_embeddings
"""

import json
import tempfile
from pathlib import Path

from sentence_transformers import SentenceTransformer

from tests.goldens import FOLDER
from tests.tiny_embedders import EMBEDDERS, TEXTS, write_tiny_embedder


def main():
    goldens = {}
    for name in EMBEDDERS:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"dtype": "float32", "attn_implementation": "eager"}
            model = SentenceTransformer(str(write_tiny_embedder(name, Path(folder))), model_kwargs=settings)
        goldens[name] = (
            model.encode(list(TEXTS), prompt_name="query", batch_size=1).astype(float).round(5).tolist()
        )
    (FOLDER / "embeddings.json").write_text(json.dumps(goldens, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
