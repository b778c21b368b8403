"""Eight clients on four adapters and their base: the speed, the texts, and the texts across a kill.

python -m loadtest.drills.adapters MODEL "--precision q8"
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from gemma_engine.loading import Checkpoint, fetch, open_checkpoint
from gemma_engine.loading.formats.spelling import spellings_of
from gemma_engine.models import FAMILIES
from loadtest.drills.service import serve_replicas, service

RANK = 16
ADAPTERS = 4
CLIENTS = 8
TOKENS = 48
ROLES = ("query", "key", "value", "attention_out", "gate", "up", "down")


def write_adapter(folder: Path, base: Checkpoint, seed: int, size: float = 0.02) -> Path:
    """Random, and on every matrix of the layers. The base may be in any format."""
    random = np.random.default_rng(seed)
    tensors = {}
    for module, (outputs, inputs) in _matrices(base):
        for half, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items():
            values = size * random.standard_normal(shape, np.float32)
            tensors[f"base_model.model.model.{module}.lora_{half}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": RANK}))
    return folder


def _matrices(base: Checkpoint) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Their names in transformers, and their shapes."""
    names = FAMILIES[base.config.family].tensor_names
    for weight, layers in base.architecture.stacks.values():
        for role, layer in product((role for role in ROLES if role in weight.parts), layers):
            spelling, *_ = spellings_of(names[role], "hf", layer)
            if not spelling.is_by_head:  # else it is stored with another, whose shape is not known here
                yield spelling.name.removesuffix(".weight"), weight.parts[role]


async def drill(model: str, flags: str, rounds: int, folder: Path) -> bool:
    base = open_checkpoint(fetch(model))
    names = [f"lora-{number}" for number in range(ADAPTERS)]
    flags += "".join(
        f" --adapter {write_adapter(folder / name, base, seed)}" for seed, name in enumerate(names)
    )
    async with service(model, f"{flags} --no-speculation --max-context 1024", TOKENS) as (server, traffic):
        models = [traffic.model, *names, *names][:CLIENTS]

        async def together(chosen: list[str]) -> tuple[list[str], float]:
            start = time.perf_counter()
            texts = await asyncio.gather(
                *(replace(traffic, model=name).read(n) for n, name in enumerate(chosen))
            )
            return texts, time.perf_counter() - start

        plain, _ = await together([traffic.model] * CLIENTS)
        traffic.expected = [await replace(traffic, model=name).read(n) for n, name in enumerate(models)]
        changed = sum(ours != theirs for ours, theirs in zip(traffic.expected, plain, strict=True))
        shares = []
        texts = []
        for _ in range(rounds):
            _, plain_s = await together([traffic.model] * CLIENTS)
            replies, mixed_s = await together(models)
            shares.append(plain_s / mixed_s)
            texts += replies
        print(f"{statistics.median(shares):.0%} of the base's speed ({min(shares):.0%} to {max(shares):.0%})")

        before = await traffic.metric("vllm:generation_tokens_total")
        running = asyncio.create_task(together(models))
        while await traffic.metric("vllm:generation_tokens_total") < before + 4 * CLIENTS:
            await asyncio.sleep(0.05)
        serve_replicas(server, "model-")[0].kill()
        for number, text in enumerate(texts + (await running)[0]):
            traffic.check(number % CLIENTS, text)
        resumes = await traffic.metric("gemma:resumes_total")
        print(
            f"Adapters change {changed} of {CLIENTS} texts. {resumes:.0f} sequences resumed after the kill."
        )
        return traffic.verdict() and resumes > 0 and changed > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="?", default="", help="of `gemma-serve serve`")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(not asyncio.run(drill(args.model, args.flags, args.rounds, Path(folder))))


if __name__ == "__main__":
    main()
