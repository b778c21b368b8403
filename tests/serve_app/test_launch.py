"""Starting and stopping, where that needs no Ray."""

import ctypes
import os
import select
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from deployments.ray_adapter import local_cluster
from deployments.ray_adapter.local_cluster import ClusterError, LocalCluster
from deployments.settings import Settings
from serve_app.cli.launch import signals_interrupt


def test_a_signal_that_another_thread_gets_is_heard_while_the_main_one_waits():
    def take_signal():
        time.sleep(0.2)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    reading, writing = os.pipe()
    rescue = threading.Timer(30, os.write, (writing, b"\n"))
    with pytest.raises(KeyboardInterrupt), signals_interrupt():
        threading.Thread(target=take_signal).start()
        rescue.start()
        select.select([reading], [], [])
    rescue.cancel()
    assert not select.select([reading], [], [], 0)[0]


def test_a_signal_is_heard_though_the_main_thread_begins_to_wait_after_it():
    """Python looks for signals between its own instructions, and there are none between these waits."""
    unslept = []
    with pytest.raises(KeyboardInterrupt), signals_interrupt():
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        unslept.extend(map(ctypes.CDLL(None).sleep, [10] * 4))
    assert len(unslept) == 4 and all(unslept)


@pytest.fixture
def disk(monkeypatch):
    disk = SimpleNamespace(f_frsize=4096, f_bavail=10**6, f_files=10**6, f_favail=10**6)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    return disk


@pytest.fixture
def cluster(monkeypatch):
    """Whose driver says nothing, as one that waits for a process of Ray's."""
    popen = local_cluster.subprocess.Popen
    monkeypatch.setattr(
        local_cluster.subprocess, "Popen", lambda _, **options: popen(["sleep", "60"], **options)
    )
    return LocalCluster("unused")


@pytest.mark.parametrize("lacking", ["f_bavail", "f_favail"])
def test_a_full_temporary_folder_is_named_before_ray_starts(disk, cluster, lacking):
    setattr(disk, lacking, 3)
    with pytest.raises(ClusterError, match=r"temporary folder .* is full.*TMPDIR"), cluster:
        pass


def test_a_temporary_folder_that_fills_while_ray_starts_ends_the_wait(disk, cluster):
    with cluster, pytest.raises(ClusterError, match="is full"):
        disk.f_bavail = 0
        next(cluster.stages(Settings(models=[{"model": "m"}])))
    assert not cluster.folder.exists()
