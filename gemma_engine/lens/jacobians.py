"""A Jacobian lens in memory, packed as the kernels read a matrix."""

from functools import cached_property

import numpy as np

from gemma_engine.execution.programs import aligned_zeros
from gemma_engine.lens.file import LensFile
from gemma_engine.loading.packing.file_pages import checksum
from gemma_engine.loading.packing.panels import pack_matrix, packed_shape, unpack_bf16


class Jacobians:
    def __init__(self, file: LensFile, width: int) -> None:
        self.slots = {layer: slot for slot, layer in enumerate(file.layers)}  # the last layer's J is identity
        self.stack = aligned_zeros((len(self.slots), *packed_shape(width, width, "bf16")), np.uint8)
        for panels, matrix in zip(self.stack, file.matrices(), strict=True):
            panels[...] = pack_matrix(matrix, "bf16")
        self.digest = checksum(self.stack.reshape(-1)).hex(), file.layers

    @cached_property
    def transposed(self) -> np.ndarray:
        """For pulling many vectors back. It takes memory only once somebody needs that."""
        stack = aligned_zeros(self.stack.shape, np.uint8)
        for panels, own in zip(stack, self.stack, strict=True):
            panels[...] = pack_matrix(np.ascontiguousarray(unpack_bf16(own).T), "bf16")
        return stack

    def pull_back(self, vector: np.ndarray, layer: int) -> np.ndarray:
        """`vector @ J`, a row at a time: BLAS would choose the order of the sums by its CPU and threads."""
        if layer not in self.slots:
            return vector
        return (vector[:, None] * unpack_bf16(self.stack[self.slots[layer]])).sum(axis=0)
