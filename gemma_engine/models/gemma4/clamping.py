"""The towers of E2B and E4B clamp what goes into and comes out of each matrix, to bounds stored beside it."""

from collections.abc import Collection

from gemma_engine.layers import AudioContext, Axis, Lazy, TowerContext, Weight, linear, padded_weights

BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def bound_weights(matrices: Collection[str]) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for bound in BOUNDS:
        names = (f"{matrix}_{bound}" for matrix in matrices)
        typical = 1e4 if "max" in bound else -1e4
        weights |= padded_weights((Axis.of(1, 1),), *names, is_bound=True, typical=typical)
    return weights


def clamped_linear(ctx: TowerContext | AudioContext, x: Lazy, name: str) -> Lazy:
    if not ctx.config.clamps:
        return linear(ctx, x, name)
    bounds = [ctx.weights[f"{name}_{bound}"] for bound in BOUNDS]
    lowest_input, highest_input, lowest_output, highest_output = bounds
    product = linear(ctx, ctx.ops.clip(x, lowest_input, highest_input, ctx.layer), name)
    return ctx.ops.clip(product, lowest_output, highest_output, ctx.layer)
