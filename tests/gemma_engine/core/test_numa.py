"""Where Linux really puts a replica's threads and pages. It needs two NUMA nodes, which QEMU can give."""

import ctypes
import mmap
import os
import platform
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gemma_engine import Engine
from gemma_engine.models import PRESETS
from gemma_engine.system.topology import read_topology
from gemma_engine.types import Request
from tests.gemma_engine.loading.writers import add_preset
from tests.gemma_engine.running import run

TOPOLOGY = read_topology()
MOVE_PAGES = {"x86_64": 279, "aarch64": 239}

pytestmark = pytest.mark.skipif(
    len(TOPOLOGY.nodes) < 2 or TOPOLOGY.quota is not None, reason="this machine has one NUMA node"
)


def nodes_of_pages(address, size):
    """Of the whole pages in that range that are in memory."""
    first = -(-address // mmap.PAGESIZE)
    pages = np.arange(first, (address + size) // mmap.PAGESIZE, dtype=np.uint64) * mmap.PAGESIZE
    found = np.zeros(len(pages), np.int32)
    arguments = MOVE_PAGES[platform.machine()], 0, len(pages), pages.ctypes.data, 0, found.ctypes.data, 0
    assert ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) == 0
    return set(found[found >= 0].tolist())


@pytest.fixture(scope="module")
def engine():
    """One layer of 26B-A4B, with few experts and tokens."""
    config = PRESETS["gemma-4-26b-a4b"].config
    layer = replace(config.layers[0], experts=replace(config.layers[0].experts, count=16))
    with pytest.MonkeyPatch.context() as patch:
        add_preset(patch, "cut", replace(config, layers=(layer,), vocab_size=4096))
        engine = Engine.load("random:cut", precision="q8", introspection=False, max_context=8192)
    run(engine, Request("a", (7, 8), 2))
    return engine


def test_a_worker_is_pinned_to_each_core_but_the_callers(engine):
    masks = [os.sched_getaffinity(int(task.name)) for task in Path("/proc/self/task").iterdir()]
    pinned = [mask for mask in masks if mask != os.sched_getaffinity(0)]
    assert sorted(map(sorted, pinned)) == sorted(list(core.cpus) for core in TOPOLOGY.cores[1:])


@pytest.mark.parametrize(("name", "experts"), [("qkv", 1), ("down", 1), ("experts_gate_up", 16)])
def test_each_node_holds_its_share_of_every_matrix(engine, name, experts):
    (stack,) = engine._model.weights.arrays[name]
    cores = [core.node for core in TOPOLOGY.cores]
    for matrix in np.split(stack, experts):
        pairs = len(matrix) // 2
        for node in TOPOLOGY.nodes:
            first, end = cores.index(node), cores.index(node) + cores.count(node)
            share = matrix[2 * -(-pairs * first // len(cores)) : 2 * -(-pairs * end // len(cores))]
            assert nodes_of_pages(share.ctypes.data, share.nbytes) == {node}


def test_the_cache_is_spread_over_all_nodes(engine):
    (pages,) = engine._model.runner.pages
    size = min(pages.nbytes, len(TOPOLOGY.nodes) << 23)
    ctypes.memset(
        pages.unsafe_buffer_pointer(), 0, size
    )  # from one thread, which alone would take its own node
    assert nodes_of_pages(pages.unsafe_buffer_pointer(), size) == set(TOPOLOGY.nodes)
