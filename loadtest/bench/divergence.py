"""KL divergence from float32: ours beside llama.cpp's on the same files, and beside OpenVINO's.

llama-perplexity saves the float32 file's log-probabilities, and every engine is compared with those,
on the second half of every 512 tokens.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from gemma_engine.core.loaded_model import LoadedModel, load_model
from gemma_engine.diagnosis.served import OPTIONS, Harness
from gemma_engine.execution.head import LogitsRequest
from gemma_engine.loading import open_checkpoint
from gemma_engine.system.topology import usable_cores
from gemma_engine.types import PRECISIONS
from loadtest.race.contenders import OPENVINO_PEER

CONTEXT = 512
FLOOR = -16  # llama-perplexity saves nothing below this log-probability, and leaves it out of its sum

Logits = Callable[[list[int], list[int]], np.ndarray]  # from a prompt and a reply, after each of its tokens


def divergence(saved: Path, bos_token: int | None, logits_of: Logits) -> float:
    _, vocab_size, chunks = map(int, np.fromfile(saved, np.int32, 3, offset=len(b"_logits_")))
    texts = np.fromfile(saved, np.int32, chunks * CONTEXT, offset=20).reshape(chunks, CONTEXT)
    row = np.dtype([("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
    expected = np.memmap(saved, row, "r", offset=20 + texts.nbytes).reshape(chunks, -1)

    divergences = []
    for tokens, rows in zip(texts.tolist(), expected, strict=True):
        if bos_token is not None:
            tokens[0] = bos_token
        found = logits_of(tokens[: CONTEXT // 2], tokens[CONTEXT // 2 : -1])
        for logits, base in zip(found, rows, strict=True):
            log_p = float(base["scale"]) * base["steps"][:vocab_size].astype(float) + base["lowest"]
            log_q = logits - np.logaddexp.reduce(logits, dtype=float)
            divergences.append(np.sum(np.exp(log_p) * (log_p - log_q), where=log_p > FLOOR))
    return float(np.mean(divergences))


def our_logits(model: LoadedModel, prompt: list[int], reply: list[int]) -> np.ndarray:
    hidden = Harness(model.runner, model.layout).outputs(prompt + reply)[len(prompt) :]
    rows = model.head.score(hidden, [LogitsRequest("all")] * len(hidden))
    return np.stack([np.array(scores.logits) for scores in rows])


def openvino_logits(python: str, folder: str, prompt: list[int], reply: list[int]) -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        question = json.dumps({"prompt": prompt, "reply": reply, "path": file.name})
        command = python, OPENVINO_PEER, folder, str(usable_cores())
        subprocess.run(command, input=question.encode(), stdout=subprocess.DEVNULL, check=True)
        return np.load(file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--text", required=True)
    parser.add_argument("--float32", required=True, help="the unquantised GGUF")
    parser.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS, default=[], help="ours, from that file"
    )
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"), help="and an exported model")
    parser.add_argument("files", type=Path, nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        command = [args.llama_perplexity, "-c", str(CONTEXT), "-f", args.text, "--kl-divergence-base", saved]
        float32_cache = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
        subprocess.run([*command, *float32_cache, "-m", args.float32], check=True, capture_output=True)
        measure = partial(divergence, saved, open_checkpoint(args.float32).tokenizer.bos_token)

        def ours(source: str | Path, precision: str = "auto") -> float:
            return measure(partial(our_logits, load_model(str(source), OPTIONS.replace(precision=precision))))

        print("| model | the peer | gemma-serve |\n|---|---|---|")
        for file in args.files:
            output = subprocess.check_output(
                [*command, "-m", file, "--kl-divergence"], stderr=subprocess.STDOUT, text=True
            )
            theirs = float(re.findall(r"Mean +KLD: +(\S+)", output)[0])
            print(f"| {file.name} | {theirs:.6f} | {ours(file):.6f} |", flush=True)
        for precision in args.precisions:
            print(f"| --precision {precision} | | {ours(args.float32, precision):.6f} |", flush=True)
        if args.openvino:
            print(f"| OpenVINO | {measure(partial(openvino_logits, *args.openvino)):.6f} | |")


if __name__ == "__main__":
    main()
