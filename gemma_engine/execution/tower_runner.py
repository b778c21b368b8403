"""Runs a tower on one view or clip at a time, a few slices to a call. Compiles only when it is built."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from jax import Array

from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.layers import Axis, audio_tower, vision_tower
from gemma_engine.layers.audio_tower import AudioTower, Samples
from gemma_engine.layers.hearing import AudioLayers
from gemma_engine.layers.parameters import storage_of
from gemma_engine.layers.vision import TowerLayers, slice_rows
from gemma_engine.layers.vision_tower import Patches, VisionTower, most_chunks
from gemma_engine.ops import Ops
from gemma_engine.types import AudioConfig, Clip, TowerConfig, View
from gemma_engine.types.audio import CLIP_TOKENS, SAMPLES_PER_TOKEN


class _Programs:
    def __init__(
        self, tower: nn.Module, new_state: Callable[[], object], arrays: Mapping[str, Array], example: object
    ) -> None:
        self.variables = {"params": dict(arrays)}
        self.new_state = compile_for(new_state)
        arguments = self.variables, example, self.new_state.out_info, np.int32(0)
        self.advance = compile_for(tower.apply, *arguments, donate=2)


class Encoding:
    """One view or clip on its way through its tower. Its working memory goes when it does."""

    def __init__(self, programs: _Programs, given: Patches | Samples, slices: int, tokens: int) -> None:
        self._programs = programs
        self._given = given
        self._slices = slices
        self._tokens = tokens
        self._state = programs.new_state()
        self._done = 0

    def advance(self, slices: int) -> np.ndarray | None:
        """Gives the soft tokens, if that finishes them."""
        self._done += slices
        programs = self._programs
        self._state = programs.advance(programs.variables, self._given, self._state, np.int32(self._done))
        soft_tokens = self._state.soft_tokens.block_until_ready()
        if self._done < self._slices:
            return None
        return np.asarray(soft_tokens).reshape(-1, soft_tokens.shape[-1])[: self._tokens].copy()


class VisionRunner:
    def __init__(
        self, config: TowerConfig, vision: TowerLayers, arrays: Mapping[str, Array], ops: Ops
    ) -> None:
        self._config = config
        tower = VisionTower(config, vision, ops, storage_of(arrays))
        new_state = partial(vision_tower.new_state, config, vision, ops)
        self._programs = _Programs(tower, new_state, arrays, _no_patches(config))

    def begin(self, view: View) -> Encoding:
        config = self._config
        patches = _patches_of(view, config)
        slices = (config.num_layers + 1) * -(-int(patches.real) // slice_rows(config))
        return Encoding(self._programs, patches, slices, int(patches.real) // config.cell**2)


class AudioRunner:
    def __init__(
        self, config: AudioConfig, hearing: AudioLayers, arrays: Mapping[str, Array], ops: Ops
    ) -> None:
        self._config = config
        self._hearing = hearing
        tower = AudioTower(config, hearing, ops, storage_of(arrays))
        self._programs = _Programs(
            tower, partial(audio_tower.new_state, config), arrays, self._samples(Clip(b""))
        )

    def begin(self, clip: Clip) -> Encoding:
        samples = self._samples(clip)
        return Encoding(
            self._programs, samples, audio_tower.count_slices(self._config), int(samples.num_tokens)
        )

    def _samples(self, clip: Clip) -> Samples:
        by_token = aligned_zeros((1 + CLIP_TOKENS, SAMPLES_PER_TOKEN), np.int16)
        by_token[1:].flat[: clip.size] = np.frombuffer(clip.data, "<i2")
        return Samples(by_token, np.int32(clip.size), np.int32(self._hearing.count_tokens(clip.size)))


class TowerRunners(NamedTuple):
    """Those that a model has."""

    output_width: int
    vision: VisionRunner | None
    audio: AudioRunner | None

    def begin(self, medium: View | Clip) -> Encoding:
        if isinstance(medium, Clip):
            assert self.audio
            return self.audio.begin(medium)
        assert self.vision
        return self.vision.begin(medium)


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
