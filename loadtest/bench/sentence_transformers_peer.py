"""Embeds the passages on its standard input with sentence-transformers, in an environment that has that."""

import json
import sys
import time

import torch
from sentence_transformers import SentenceTransformer


def main() -> None:
    name, dtype, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    model = SentenceTransformer(name, model_kwargs={"dtype": dtype})
    passages = json.load(sys.stdin)
    model.encode(passages[:32])  # to warm up
    start = time.perf_counter()
    vectors = model.encode(passages, normalize_embeddings=True)
    seconds = time.perf_counter() - start
    json.dump([vectors.tolist(), seconds], sys.stdout)


if __name__ == "__main__":
    main()
