"""Runs a vision tower on one view at a time, a few slices to a call. Compiles only when it is built."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from jax import Array

from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.layers.tower import Patches, Tower, most_chunks, new_state
from gemma_engine.layers.vision import Axis, TowerLayers, slice_rows
from gemma_engine.ops import Ops
from gemma_engine.types import ImageSpan, TowerConfig


class TowerRunner:
    def __init__(
        self, config: TowerConfig, layers: TowerLayers, arrays: Mapping[str, Array], ops: Ops
    ) -> None:
        self.config = config
        self.variables = {"params": dict(arrays)}
        self.new_state = compile_for(partial(new_state, config, layers, ops))
        example = self.variables, _no_patches(config), self.new_state.out_info, np.int32(0)
        self.program = compile_for(Tower(config, layers, ops).apply, *example, donate=2)


class Encoding:
    """One view on its way through the tower. Its working memory goes when it does."""

    def __init__(self, runner: TowerRunner, image: ImageSpan) -> None:
        self._runner, self._tokens = runner, image.stop - image.start
        self._patches, self._state = _patches_of(image, runner.config), runner.new_state()
        self._done = 0
        self._slices = (runner.config.layers + 1) * -(-int(self._patches.real) // slice_rows(runner.config))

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
    chunks, rows, values = most_chunks(config), slice_rows(config), Axis.of(3 * config.patch**2).size
    pixels, positions = aligned_zeros((chunks, rows, values), np.uint8), np.zeros((chunks, 2, rows), np.int32)
    return Patches._make([pixels, positions, np.int32(0)])


def _patches_of(image: ImageSpan, config: TowerConfig) -> Patches:
    """Cell by cell, so that a chunk can be pooled by itself."""
    patch, cell = config.patch, config.cell
    across, down = (side // (patch * cell) for side in image.size)
    grid = np.frombuffer(image.pixels, np.uint8).reshape(down, cell, patch, across, cell, 3 * patch)
    values = grid.transpose(0, 3, 1, 4, 2, 5).reshape(-1, 3 * patch**2)
    cell_y, cell_x, y, x = np.indices((down, across, cell, cell)).reshape(4, -1)

    pixels, positions, _ = map(np.asarray, _no_patches(config))
    pixels.reshape(-1, pixels.shape[2])[: len(values), : values.shape[1]] = values
    chunk, row = np.divmod(np.arange(len(values)), slice_rows(config))
    positions[chunk, 0, row], positions[chunk, 1, row] = cell_x * cell + x, cell_y * cell + y
    return Patches._make([pixels, positions, np.int32(len(values))])
