import pytest

from gemma_engine import ModelError, cgroup
from gemma_engine.checkpoints import open_checkpoint
from gemma_engine.cores import usable_cores
from gemma_engine.memory import GIB, plan_memory
from gemma_engine.spec import EngineOptions


def plan(size, gib, **options):
    return plan_memory(open_checkpoint(f"random:{size}"), EngineOptions(**options), int(gib * GIB))


@pytest.mark.parametrize(("size", "gib"), [("270m", 0.10), ("4b", 2.61), ("27b", 10.41)])
def test_local_layers_hold_only_their_window(size, gib):
    assert plan(size, 256, max_batch=1, step_tokens=1).cache_bytes / GIB == pytest.approx(gib, abs=0.01)


def test_the_context_shrinks_to_fit_unless_it_was_asked_for():
    fitted = plan("27b", 22, precision="q4")
    assert 2048 < fitted.context < 131072
    assert fitted.total_bytes < 22 * GIB
    with pytest.raises(ModelError, match=r"Too little memory.*22\.0 GiB are available.*--max-context"):
        plan("27b", 22, precision="q4", max_context=131072)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_context": 40000}, "context is 32768"),
        ({"max_context": 4096, "cache_bytes": 10**6}, "cannot hold one sequence of 4096"),
        ({"cache_bytes": 100 * GIB}, "Too little memory"),
    ],
)
def test_what_cannot_fit_is_refused(options, message):
    with pytest.raises(ModelError, match=message):
        plan("270m", 8, **options)


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.max": "1000",
    "sys/fs/cgroup/pod/app/memory.stat": "anon 300\nfile 600\n",
}
V1 = {
    "proc/self/cgroup": "4:memory:/not/mounted\n2:cpu,cpuacct:/\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.stat": "total_cache 600\ntotal_rss 300\n",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_a_containers_limits_hold(tmp_path, monkeypatch, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    write_tree(tmp_path, files)
    assert (usable_cores(tmp_path), cgroup.memory_left(tmp_path)) == (2, 700)


def test_siblings_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 4})
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_tree(tmp_path, {path.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    assert usable_cores(tmp_path) == 3
