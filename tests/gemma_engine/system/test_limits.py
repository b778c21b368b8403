import pytest

from gemma_engine.system import cgroup
from gemma_engine.system.topology import read_topology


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


THROTTLED = V2 | {"sys/fs/cgroup/pod/app/memory.max": "2000", "sys/fs/cgroup/pod/app/memory.high": "1000"}


@pytest.mark.parametrize("files", [V1, V2, THROTTLED])
def test_a_containers_limits_hold(tmp_path, monkeypatch, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    write_tree(tmp_path, files)
    assert (read_topology(tmp_path).usable_cores, cgroup.memory_left(tmp_path)) == (2, 700)


def test_siblings_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 4})
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_tree(tmp_path, {path.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    assert read_topology(tmp_path).usable_cores == 3
