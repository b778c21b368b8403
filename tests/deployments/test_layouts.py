"""The default layout on machines as Linux describes them. Each expected layout is worked out by hand."""

import pytest

from deployments.division import filling
from deployments.replica.core_claims import choose
from deployments.settings import ModelSettings
from deployments.sizing import known_shape, plan_replica
from gemma_engine.system.memory import GIB
from gemma_engine.system.topology import read_topology
from tests.gemma_engine.system.test_limits import write_tree

# The cores of each NUMA node, in the order of their CPUs. A core's second thread comes after all the first.
EPYC = [16] * 8  # two 7763s, with four nodes to a socket
XEON = [43, 43, 42] * 2  # two 6980Ps, with three sub-NUMA clusters each


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(sizes, in_pod=False, quota=None, allowed=None):
        nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
        cores = len(nodes)
        files = {"sys/devices/system/cpu/online": f"0-{2 * cores - 1}\n", "proc/self/cgroup": "0::/\n"}
        for cpu in range(2 * cores):
            folder = f"sys/devices/system/cpu/cpu{cpu}"
            files[f"{folder}/topology/thread_siblings_list"] = f"{cpu % cores},{cpu % cores + cores}\n"
            files[f"{folder}/node{nodes[cpu % cores]}"] = ""
        files["sys/fs/cgroup/cpu.max"] = f"{quota * 100_000 if quota else 'max'} 100000\n"
        write_tree(tmp_path, files)
        (tmp_path / "proc/self/ns").mkdir()
        (tmp_path / "proc/self/ns/pid").symlink_to("pid:[4026533012]" if in_pod else "pid:[4026531836]")
        monkeypatch.setattr("os.sched_getaffinity", lambda _: allowed or range(2 * cores))
        return read_topology(tmp_path)

    return describe


def default_layout(topology, size, gib, neighbours=0, **given):
    """And the tokens of its step."""
    model, checkpoint = known_shape(ModelSettings(model=size, precision="q8", max_context=32768, **given))
    model = filling(model, checkpoint, gib * GIB, topology, neighbours)
    return model, (model.replicas, model.threads, plan_replica(model, checkpoint, gib * GIB).step_tokens)


def nodes_of_replicas(topology, model):
    free, spans = list(topology.cores), []
    for _ in range(model.replicas):
        chosen = choose(free, model.threads)
        free = [core for core in free if core not in chosen]
        spans.append(sorted({core.node for core in chosen}))
    return sorted(spans)


# A replica of 31B is planned at about 91 GiB, and one of 26B-A4B at about 42.
@pytest.mark.parametrize(
    ("sizes", "size", "gib", "expected", "nodes"),
    [
        (EPYC, "gemma-4-31b", 1024, (8, 16, 256), [[node] for node in range(8)]),
        (EPYC, "gemma-4-31b", 512, (4, 32, 256), [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (EPYC, "gemma-4-31b", 256, (2, 64, 512), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (EPYC, "gemma-4-31b", 128, (1, 128, 1024), [list(range(8))]),
        (EPYC, "gemma-4-26b-a4b", 512, (8, 16, 512), [[node] for node in range(8)]),
        (EPYC, "1b", 512, (16, 8, 256), [[node // 2] for node in range(16)]),
        (XEON, "gemma-4-31b", 1536, (6, 42, 256), [[node] for node in range(6)]),
        (XEON, "gemma-4-31b", 256, (2, 128, 1024), [[0, 1, 2], [3, 4, 5]]),
        (XEON, "gemma-4-26b-a4b", 1536, (12, 21, 512), [[node // 2] for node in range(12)]),
    ],
)
def test_a_whole_server(machine, sizes, size, gib, expected, nodes):
    topology = machine(sizes)
    model, layout = default_layout(topology, size, gib)
    assert layout == expected
    assert nodes_of_replicas(topology, model) == nodes


def test_a_pod_with_a_quota_runs_so_many_threads_and_pins_none(machine):
    topology = machine(EPYC, in_pod=True, quota=40)
    model, layout = default_layout(topology, "gemma-4-26b-a4b", 128)
    assert layout == (2, 20, 512)
    assert (model.pin_cores, topology.is_shared) == (None, True)
    assert not any(seat.cpus for seat in topology.seats(20))


def test_a_pod_without_a_quota_has_the_whole_server(machine):
    model, layout = default_layout(machine(EPYC, in_pod=True), "gemma-4-31b", 1024)
    assert (layout, model.pin_cores) == ((8, 16, 256), True)


def test_cpus_that_lie_unevenly_over_two_nodes_make_one_replica(machine):
    topology = machine(EPYC, in_pod=True, allowed=range(6, 22))
    assert not topology.is_shared
    assert default_layout(topology, "gemma-4-31b", 1024)[1] == (1, 16, 256)


def test_an_embedding_model_gets_one_replicas_cores(machine):
    assert default_layout(machine(EPYC), "gemma-4-31b", 1024, neighbours=1)[1] == (7, 16, 256)


def test_a_larger_step_never_costs_what_was_asked_for(machine):
    topology = machine([128])
    assert default_layout(topology, "gemma-4-31b", 128, step_tokens=64)[1] == (1, 128, 64)
    model, checkpoint = known_shape(ModelSettings(model="gemma-4-31b", max_context=32768, max_batch=1))
    least = plan_replica(model, checkpoint, 128 * GIB).cache_bytes
    assert default_layout(topology, "gemma-4-31b", 64, cache_bytes=least)[1] == (1, 128, 256)
