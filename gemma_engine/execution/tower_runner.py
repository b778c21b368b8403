"""Runs a vision tower on one view at a time, a few slices to a call. Compiles only when it is built."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from jax import Array

from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.layers import Axis
from gemma_engine.layers.parameters import storage_of
from gemma_engine.layers.tower import Patches, Tower, most_chunks, new_state
from gemma_engine.layers.vision import TowerLayers, slice_rows
from gemma_engine.ops import Ops
from gemma_engine.types import TowerConfig, View


class TowerRunner:
    def __init__(
        self, config: TowerConfig, vision: TowerLayers, arrays: Mapping[str, Array], ops: Ops
    ) -> None:
        self.config = config
        self.variables = {"params": dict(arrays)}
        self.new_state = compile_for(partial(new_state, config, vision, ops))
        example = self.variables, _no_patches(config), self.new_state.out_info, np.int32(0)
        self.program = compile_for(Tower(config, vision, ops, storage_of(arrays)).apply, *example, donate=2)


class Encoding:
    """One view on its way through the tower. Its working memory goes when it does."""

    def __init__(self, runner: TowerRunner, view: View) -> None:
        self._runner = runner
        self._patches = _patches_of(view, runner.config)
        self._tokens = int(self._patches.real) // runner.config.cell**2
        self._state = runner.new_state()
        self._done = 0
        slices_per_layer = -(-int(self._patches.real) // slice_rows(runner.config))
        self._slices = (runner.config.num_layers + 1) * slices_per_layer

    def advance(self, slices: int) -> np.ndarray | None:
        """Gives the soft tokens, if that finishes them."""
        self._done += slices
        runner = self._runner
        self._state = runner.program(runner.variables, self._patches, self._state, np.int32(self._done))
        soft_tokens = self._state.soft_tokens.block_until_ready()
        if self._done < self._slices:
            return None
        return np.asarray(soft_tokens).reshape(-1, runner.config.output_width)[: self._tokens].copy()


def _no_patches(config: TowerConfig) -> Patches:
    chunks = most_chunks(config)
    rows = slice_rows(config)
    values = Axis.of(3 * config.patch**2).size
    pixels = aligned_zeros((chunks, rows, values), np.uint8)
    positions = np.zeros((chunks, 2, rows), np.int32)
    return Patches(pixels, positions, real=np.int32(0))


def _patches_of(view: View, config: TowerConfig) -> Patches:
    """Cell by cell, so that a chunk can be pooled by itself."""
    patch = config.patch
    cell = config.cell
    across, down = (side // (patch * cell) for side in view.size)
    grid = np.frombuffer(view.pixels, np.uint8).reshape(down, cell, patch, across, cell, 3 * patch)
    values = grid.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 3 * patch**2)
    cell_y, cell_x, y, x = np.indices((down, across, cell, cell)).reshape(4, -1)

    pixels, positions, _ = map(np.asarray, _no_patches(config))
    pixels.reshape(-1, pixels.shape[2])[: len(values), : values.shape[1]] = values
    chunk, row = np.divmod(np.arange(len(values)), slice_rows(config))
    positions[chunk, 0, row] = cell_x * cell + x
    positions[chunk, 1, row] = cell_y * cell + y
    return Patches(pixels, positions, real=np.int32(len(values)))
