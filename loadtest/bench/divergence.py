"""KL divergence from float32, ours beside llama.cpp's, on the same quantised files and text.

llama-perplexity saves the float32 file's log-probabilities, and both engines are compared with those,
on the second half of every 512 tokens.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from gemma_engine.core.loaded_model import load_model
from gemma_engine.diagnosis.served import OPTIONS, Harness
from gemma_engine.execution.head import LogitsRequest

FLOOR = -16  # llama-perplexity saves nothing below this log-probability, and leaves it out of its sum


def our_divergence(source: Path, saved: Path) -> float:
    context, vocab_size, chunks = map(int, np.fromfile(saved, np.int32, 3, offset=len(b"_logits_")))
    texts = np.fromfile(saved, np.int32, chunks * context, offset=20).reshape(chunks, context)
    row = np.dtype([("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
    expected = np.memmap(saved, row, "r", offset=20 + texts.nbytes).reshape(chunks, -1)

    model = load_model(str(source), OPTIONS)
    divergences = []
    for tokens, rows in zip(texts.tolist(), expected, strict=True):
        if model.card.tokenizer.bos_token is not None:
            tokens[0] = model.card.tokenizer.bos_token
        hidden = Harness(model.runner, model.layout).outputs(tokens)[context // 2 : -1]
        for scores, base in zip(
            model.head.score(hidden, [LogitsRequest("all")] * len(hidden)), rows, strict=True
        ):
            log_p = base["scale"] * base["steps"][:vocab_size].astype(np.float32) + base["lowest"]
            log_q = scores.log_softmax()
            divergences.append(np.sum(np.exp(log_p) * (log_p - log_q), where=log_p > FLOOR, dtype=np.float64))
    return float(np.mean(divergences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--text", required=True)
    parser.add_argument("--float32", required=True, help="the unquantised GGUF")
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        command = [args.llama_perplexity, "-c", "512", "-f", args.text, "--kl-divergence-base", saved, "-m"]
        subprocess.run([*command, args.float32], check=True, capture_output=True)
        print("| file | llama.cpp | gemma-serve | ratio |\n|---|---|---|---|")
        for file in args.files:
            output = subprocess.check_output(
                [*command, file, "--kl-divergence"], stderr=subprocess.STDOUT, text=True
            )
            theirs = float(re.findall(r"Mean +KLD: +(\S+)", output)[0])
            ours = our_divergence(file, saved)
            print(f"| {file.name} | {theirs:.5f} | {ours:.5f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
