"""Each kernel against this machine's limits, at Gemma 3 1B's shapes: python -m loadtest.bench.kernels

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
from gemma_engine.cache.layout import PAGE_TOKENS
from gemma_engine.checkpoints import load_weights, open_checkpoint
from gemma_engine.cores import usable_cores
from gemma_engine.ops import Batch, Pools, Site
from gemma_engine.ops.native import NativeOps
from gemma_engine.spec import Precision

MODEL = "random:1b"


class Case(NamedTuple):
    name: str
    run: Callable[[], Any]
    bytes_read: float
    multiply_adds: float


def products(ops: NativeOps, precision: Precision) -> Iterator[Case]:
    checkpoint = open_checkpoint(MODEL)
    config, weights = checkpoint.config, jax.device_put(load_weights(checkpoint, precision).arrays)

    @jax.jit
    def every_layer(x: jax.Array, stack: jax.Array) -> jax.Array:  # far more than any cache holds
        def one(layer: jax.Array) -> jax.Array:
            return ops.gated_linear(x, stack, Site(layer, len(x)), activation="gelu")[0, 0]

        return jax.lax.map(one, jnp.arange(config.layers))

    @jax.jit
    def best(x: jax.Array, head: jax.Array, screen: jax.Array | None) -> Any:
        allowed = jnp.full((len(x), head.shape[1]), 0xFFFF, jnp.uint16)
        return ops.best_tokens(x, head, screen, allowed, len(x), count=64)

    for rows in (1, 4, 16, 256):
        x = _normal(rows, config.width)
        size = config.layers * 2 * config.ffn_width * config.width
        run = jax.tree_util.Partial(every_layer, x, weights["gate_up"])
        yield Case(f"{precision} product, {rows} rows", run, weights["gate_up"].nbytes, rows * size)
    for rows in (1, 16) if precision == "q8" else ():
        for name, screen in (("exact", None), ("screened", weights["screen"])):
            run = jax.tree_util.Partial(best, _normal(rows, config.width), weights["embedding"], screen)
            read = weights["embedding"].nbytes if screen is None else screen.nbytes
            yield Case(f"q8 head, {name}, {rows} rows", run, read, rows * config.vocab_size * config.width)


def attention(ops: NativeOps, sequences: int, new_tokens: int, context: int) -> Case:
    config, layers, pages = open_checkpoint(MODEL).config, 16, context // PAGE_TOKENS
    rows = sequences * new_tokens
    owners, offsets = np.divmod(np.arange(rows, dtype=np.int32), new_tokens)
    tables = np.arange(sequences * pages, dtype=np.int32).reshape(1, sequences, pages).repeat(2, axis=0)
    parts = owners, offsets + context - new_tokens, owners, tables, rows, rows
    batch = Batch._make([*map(jnp.asarray, parts), None, None])
    qkv = _normal(rows, (config.heads + 2) * config.head_dim)
    page = (1, 2, PAGE_TOKENS, config.head_dim)
    pools = Pools(*(jnp.full((layers, count, *page), 0.01, jnp.float16) for count in (sequences * pages, 1)))

    def one(pools: Pools, layer: jax.Array) -> tuple[Pools, jax.Array]:
        out, pools = ops.attend(qkv, pools, batch, jnp.int32(0), Site(layer, rows), window=0, scale=0.06)
        return pools, out[0, 0]

    every_layer = jax.jit(lambda pools: jax.lax.scan(one, pools, jnp.arange(layers)), donate_argnums=0)

    def run() -> Pools:
        nonlocal pools
        pools, _ = every_layer(pools)
        return pools

    work = layers * rows * (context - new_tokens / 2) * 2 * config.heads * config.head_dim
    return Case(f"attention, {sequences} x {new_tokens} rows at {context}", run, pools.global_.nbytes, work)


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--only", nargs="+", default=["bf16", "q8", "q4", "attention"])
    args = parser.parse_args()
    bandwidth, peak = kernels.measure_limits(args.threads)
    ops = NativeOps(kernels.select_variant())
    print(f"{ops.name} on {args.threads} threads")
    print(f"limits: {bandwidth / 1e9:.1f} GB/s, {peak / 1e9:.0f} G multiply-adds/s\n")
    print("| kernel | ms | of memory speed | of arithmetic |\n|---|---|---|---|")
    shapes = (1, 1, 8192), (16, 1, 512), (1, 256, 2048)
    for kind in args.only:
        for case in (
            (attention(ops, *shape) for shape in shapes) if kind == "attention" else products(ops, kind)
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
