"""On a made-up machine: two NUMA nodes of four cores, whose second threads are CPUs 8 to 15."""

import pytest

from deployments.replica.core_claims import ALONE, Claimant, pin_thread
from gemma_engine.system.topology import read_topology
from tests.gemma_engine.system.test_limits import V2, write_tree


@pytest.fixture
def start(tmp_path, monkeypatch):
    for cpu in range(16):
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        siblings = f"{cpu % 8},{cpu % 8 + 8}\n"
        write_tree(
            tmp_path,
            {f"{folder}/topology/thread_siblings_list": siblings, f"{folder}/node{cpu % 8 // 4}": ""},
        )
    write_tree(tmp_path, {"sys/devices/system/cpu/online": "0-15\n"})
    replicas = []

    def start(threads, allowed=range(16), pins=None, claimant=ALONE, siblings=None):
        """The threads and the CPUs of a new replica; None if it is not pinned."""
        masks = [None]
        monkeypatch.setattr("os.sched_getaffinity", lambda _: allowed)
        monkeypatch.setattr("os.sched_setaffinity", lambda _, cpus: masks.append(sorted(cpus)))
        threads, claims = pin_thread(
            threads, read_topology(tmp_path), pins, claimant, siblings, folder=tmp_path / "claims"
        )
        replicas.append(claims)
        return threads, masks[-1]

    def kill(number):
        for file in replicas[number].values():
            file.close()

    start.kill = kill
    yield start
    for number in range(len(replicas)):
        kill(number)


def test_replicas_take_disjoint_cores_within_one_node(start):
    assert start(3) == (3, [0, 1, 2, 8, 9, 10])
    assert start(2) == (2, [4, 5, 12, 13])
    assert start(1) == (1, [3, 11])  # the tighter fit


def test_a_replica_spans_nodes_only_if_it_must(start):
    start(1)
    assert start(5) == (5, [1, 4, 5, 6, 7, 9, 12, 13, 14, 15])


def test_without_free_cores_a_replica_shares_and_says_so(start, caplog):
    start(7)
    assert start(2) == (2, None)
    assert "this replica shares" in caplog.text


def test_a_replacement_gets_the_cores_of_the_dead(start):
    first, _ = start(4), start(4)
    start.kill(0)
    assert start(4) == first


def test_a_models_next_generation_takes_over_its_cores_while_it_still_runs(start):
    old = [start(2, claimant=Claimant("a", "1")) for _ in range(2)]
    start(4, claimant=Claimant("b", "1"))
    assert [start(2, claimant=Claimant("a", "2")) for _ in range(3)] == [*old, (2, None)]
    start.kill(0)
    assert start(1, claimant=Claimant("c", "1")) == (1, None)


def test_a_replacement_waits_for_the_cores_of_one_that_is_being_killed(start, monkeypatch):
    ours = {"claimant": Claimant("a", "1"), "siblings": 1}
    first, _ = start(4, **ours), start(4, **ours)
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("there is nobody to wait for"))
    assert start(4, claimant=Claimant("a", "1"), siblings=2) == (4, None)
    monkeypatch.setattr("time.sleep", lambda _: start.kill(0))
    assert start(4, **ours) == first


def test_siblings_in_different_affinity_masks_are_one_core(start):
    assert start(1, allowed=[0, 1]) == (1, [0])
    assert start(1, allowed=[8, 9]) == (1, [9])


def test_a_cpu_quota_caps_the_threads_and_pins_nothing(start, tmp_path, caplog):
    write_tree(tmp_path, V2)
    assert start(8) == (2, None)
    assert "allows 2.5 cores" in caplog.text


def test_a_quota_counts_hardware_threads_and_not_cores(start, tmp_path):
    write_tree(tmp_path, V2 | {"sys/fs/cgroup/pod/cpu.max": "800000 100000"})
    assert start(4) == (4, None)


def test_a_container_pins_only_cpus_that_are_its_own_or_when_told_to(start, tmp_path):
    (tmp_path / "proc/self/ns").mkdir(parents=True)
    (tmp_path / "proc/self/ns/pid").symlink_to("pid:[4026532999]")
    assert start(2) == (2, None)
    assert start(2, allowed=[4, 5, 6, 7]) == (2, [4, 5])
    assert start(1, pins=True) == (1, [6, 14])
