"""Each kernel against this machine's limits, at Gemma's shapes: python -m loadtest.bench.kernels

Arithmetic is a share of peak float32 multiply-adds, which integer kernels can exceed.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gemma_engine import kernels
from gemma_engine.cache.layout import GroupLayout
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.kernels.limits import measure_limits
from gemma_engine.loading import load_weights, open_checkpoint
from gemma_engine.ops import Batch, PagedCache
from gemma_engine.ops.native import NativeOps
from gemma_engine.system.topology import read_topology, usable_cores
from gemma_engine.types import PRECISIONS, Precision

MODEL = "random:1b"
CACHED_TOKENS = 65_536  # over all layers, so that the processor's caches do not hold them
ATTENTION = (  # the model, sequences, new tokens of each, and context
    ("1b", 1, 1, 8192),
    ("1b", 16, 1, 512),
    ("1b", 1, 256, 2048),
    *((model, 1, tokens, 32_768) for model in ("gemma-4-26b-a4b", "gemma-4-31b") for tokens in (1, 48)),
)


class Case(NamedTuple):
    name: str
    run: Callable[[], Any]
    bytes_read: float
    multiply_adds: float


def products(ops: NativeOps, precision: Precision) -> Iterator[Case]:
    checkpoint = open_checkpoint(MODEL)
    config = checkpoint.config
    weights = jax.device_put(load_weights(checkpoint, precision).arrays)

    @jax.jit
    def every_layer(x: jax.Array, stack: jax.Array) -> jax.Array:  # far more than any cache holds
        def one(layer: jax.Array) -> jax.Array:
            return ops.linear(x, stack, layer, len(x))[0, 0]

        return jax.lax.map(one, jnp.arange(len(config.layers)))

    @jax.jit
    def best(x: jax.Array, head: jax.Array, screen: jax.Array | None) -> Any:
        allowed = jnp.full((len(x), head.shape[1]), 0xFFFF, jnp.uint16)
        return ops.best_tokens(x, head, screen, allowed, len(x), count=64)

    for rows in (1, 4, 16, 256):
        x = _normal(rows, config.width)
        size = sum(2 * spec.ffn_width * config.width for spec in config.layers)
        run = jax.tree_util.Partial(every_layer, x, weights["gate_up"])
        yield Case(f"{precision} product, {rows} rows", run, weights["gate_up"].nbytes, rows * size)
    if precision != "q8":
        return
    for rows in (1, 16):
        for name, screen in (("exact", None), ("screened", weights["screen"])):
            run = jax.tree_util.Partial(best, _normal(rows, config.width), weights["embedding"], screen)
            read = weights["embedding"].nbytes if screen is None else screen.nbytes
            yield Case(f"q8 head, {name}, {rows} rows", run, read, rows * config.vocab_size * config.width)


def attention(ops: NativeOps, model: str, sequences: int, new_tokens: int, context: int) -> Case:
    """On the model's global layers."""
    spec = next(spec for spec in open_checkpoint(f"random:{model}").config.layers if not spec.window)
    layers = max(1, CACHED_TOKENS // context)
    rows = sequences * new_tokens
    owners, offsets = np.divmod(np.arange(rows, dtype=np.int32), new_tokens)
    tables = jnp.arange(sequences * context // PAGE_TOKENS).reshape(sequences, -1)
    columns = np.stack([owners, offsets + context - new_tokens, owners])
    batch = jax.device_put(Batch.of_columns(columns, num_rows=rows, num_outputs=rows))
    qkv = _normal(rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
    pages = jnp.full(GroupLayout(spec.cache, layers, tables.size).shape, 0x3800, jnp.int16)

    def one(pages: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        out, pages = ops.attend(qkv, PagedCache(pages, tables), batch, layer, rows, spec=spec)
        return pages, out[0, 0]

    every_layer = jax.jit(lambda pages: jax.lax.scan(one, pages, jnp.arange(layers)), donate_argnums=0)

    def run() -> jax.Array:
        nonlocal pages
        pages, _ = every_layer(pages)
        return pages

    work = layers * rows * (context - new_tokens / 2) * 2 * spec.heads * spec.head_dim
    return Case(
        f"attention of {model}, {sequences} x {new_tokens} rows at {context}", run, pages.nbytes, work
    )


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--only", nargs="+", default=[*PRECISIONS, "attention"])
    args = parser.parse_args()
    bandwidth, peak = measure_limits(read_topology().seats(args.threads))
    ops = NativeOps(kernels.select_variant(), bf16_dots=True)
    print(f"{ops.name} on {args.threads} threads")
    print(f"limits: {bandwidth / 1e9:.1f} GB/s, {peak / 1e9:.0f} G multiply-adds/s\n")
    print("| kernel | ms | of memory speed | of arithmetic |\n|---|---|---|---|")
    for kind in args.only:
        for case in (
            (attention(ops, *shape) for shape in ATTENTION) if kind == "attention" else products(ops, kind)
        ):
            seconds = min(_seconds(case.run) for _ in range(5))
            shares = case.bytes_read / bandwidth, case.multiply_adds / peak
            print(
                f"| {case.name} | {1000 * seconds:.1f} |",
                *(f"{s / seconds:.0%} |" for s in shares),
                flush=True,
            )


if __name__ == "__main__":
    main()
