import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gemma_engine.errors import ModelError
from gemma_engine.loading import load_weights, open_checkpoint, packed_bytes
from gemma_engine.loading.packing import weights
from gemma_engine.loading.packing.placement import Placement
from gemma_engine.system.paths import cache_dir
from tests.gemma_engine.loading.writers import tiny_weights, write_gguf

LIMIT = "GEMMA_SERVE_WEIGHT_CACHE_GIB"


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "m.gguf")


@pytest.fixture
def packings(monkeypatch):
    """Grows by one each time that a model is packed."""
    calls, fill = [], weights._fill
    monkeypatch.setattr(weights, "_fill", lambda *arguments: (calls.append(1), fill(*arguments)))
    return calls


def load(model, precision="q8", **options):
    return load_weights(open_checkpoint(str(model)), precision, **options)


def entries(folder):
    return set(folder.glob("*.packed"))


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("GEMMA_SERVE_CACHE", "~/chosen")
    assert cache_dir() == Path("/home/me/chosen")
    monkeypatch.delenv("GEMMA_SERVE_CACHE")
    assert cache_dir() == Path("/xdg/gemma-serve")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_dir() == Path("/home/me/.cache/gemma-serve")


def test_cold_warm_and_uncached_loads_agree(model, packings, monkeypatch, weight_cache, caplog):
    monkeypatch.setenv(LIMIT, "0")
    uncached = load(model)
    assert not weight_cache.exists()
    monkeypatch.delenv(LIMIT)
    cold, warm = load(model), load(model)
    assert len(packings) == 2
    assert not caplog.messages
    for loaded in (uncached, cold, warm):
        assert loaded.digest == uncached.digest
        np.testing.assert_equal(loaded.arrays, uncached.arrays)
        assert not any(array.flags.writeable for array in loaded.arrays.values())


def test_all_loads_map_the_same_pages(model, weight_cache):
    cold, warm = load(model), load(model)
    (entry,) = entries(weight_cache)
    with entry.open("r+b") as file:
        file.write(b"mark")
    assert [loaded.arrays["embedding"].tobytes()[:4] for loaded in (cold, warm)] == [b"mark", b"mark"]


def test_what_makes_another_entry(model, weight_cache, monkeypatch):
    assert load(model, "auto").digest == load(model, "bf16").digest
    assert len(entries(weight_cache)) == 1
    assert load(model, "q8").digest != load(model, "bf16").digest
    assert load(model, placement=Placement((1,))).digest == load(model).digest
    monkeypatch.setattr("gemma_engine.loading.packing.weight_cache.LAYOUT_VERSION", 0)
    load(model)
    assert len(entries(weight_cache)) == 4


def test_a_changed_source_replaces_its_entry_and_leaves_running_replicas_alone(model, weight_cache):
    before, stat = load(model), model.stat()
    kept = before.arrays["down"].copy()
    write_gguf(model, weights=tiny_weights("gemma3", seed=1))
    os.utime(model, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load(model).digest != before.digest
    assert len(entries(weight_cache)) == 1
    np.testing.assert_array_equal(before.arrays["down"], kept)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data[:-32] + bytes(16) + data[-16:],
    ],
    ids=["empty", "short", "long", "one bit", "checksum"],
)
def test_a_damaged_entry_is_rebuilt(model, weight_cache, caplog, damage):
    digest = load(model).digest
    (entry,) = entries(weight_cache)
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert load(model).digest == digest
    assert entry.read_bytes() == intact
    assert "stale or damaged" in caplog.text


def test_what_a_dead_writer_left_is_removed(model, weight_cache):
    load(model)
    (entry,) = entries(weight_cache)
    entry.rename(entry.with_suffix(".partial"))
    (weight_cache / "another.0.partial").write_bytes(b"half")
    load(model)
    assert list(weight_cache.glob("*.pa*")) == [entry]


def test_replicas_that_start_together_pack_once(model, packings):
    start = threading.Barrier(4)

    def replica(_):
        start.wait(30)
        return load(model).digest

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(replica, range(4)))) == 1
    assert len(packings) == 1


def test_nodes_that_start_together_pack_once_and_copy(model, packings, weight_cache):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda node: load(model, placement=Placement((node,))), range(4)))
    assert len(packings) == 1
    contents = [entry.read_bytes() for entry in entries(weight_cache)]
    assert contents == contents[:1] * 4


def test_another_nodes_damage_is_not_copied(model, packings, weight_cache):
    digest = load(model).digest
    (entry,) = entries(weight_cache)
    with entry.open("r+b") as file:
        file.write(b"damage")
    assert load(model, placement=Placement((1,))).digest == digest
    assert len(packings) == 2


def test_one_model_is_packed_while_another_is(model, weight_cache, monkeypatch):
    both_are_packing, fill = threading.Barrier(2), weights._fill
    monkeypatch.setattr(weights, "_fill", lambda *arguments: (both_are_packing.wait(30), fill(*arguments)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda precision: load(model, precision), ["q8", "bf16"]))
    assert len(entries(weight_cache)) == 2


@pytest.mark.parametrize("precision", ["q8", "int8", "q4"])
def test_any_number_of_cores_packs_the_same_bytes(tiny_model, monkeypatch, precision):
    monkeypatch.setenv(LIMIT, "0")
    monkeypatch.setattr("gemma_engine.loading.packing.panels._CHUNK_WEIGHTS", 4096)
    digests = set()
    for cores in (1, 128):
        monkeypatch.setattr("os.sched_getaffinity", lambda _, cores=cores: range(cores))
        digests.add(load(tiny_model("gemma-27b-like"), precision).digest)
    assert len(digests) == 1


def test_the_least_recently_used_entry_goes_first(model, weight_cache, monkeypatch, packings):
    monkeypatch.setenv(LIMIT, str(2.5 * packed_bytes(open_checkpoint(str(model)), "q8") / 2**30))
    others = [shutil.copy(model, model.with_name(f"{name}.gguf")) for name in "ab"]
    load(model)
    (first,) = entries(weight_cache)
    load(others[0])
    (second,) = entries(weight_cache) - {first}
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    load(model)
    load(others[1])
    assert (first.exists(), second.exists(), len(entries(weight_cache))) == (True, False, 2)
    assert len(packings) == 3


@pytest.mark.parametrize(("is_set", "copies"), [(True, 1), (False, 2)])
def test_the_copies_of_numa_nodes_do_not_evict_each_other(model, weight_cache, monkeypatch, is_set, copies):
    room = 1.5 * packed_bytes(open_checkpoint(str(model)), "q8") / 2**30
    monkeypatch.setattr("gemma_engine.loading.packing.weight_cache._DEFAULT_LIMIT_GIB", room)
    monkeypatch.setattr("gemma_engine.loading.packing.weight_cache.numa_nodes", lambda: 2)
    monkeypatch.setenv(LIMIT, str(room) * is_set)
    load(model, placement=Placement((0,)))
    (first,) = entries(weight_cache)
    load(model, placement=Placement((1,)))
    assert (first.exists(), len(entries(weight_cache))) == (True, copies)


@pytest.mark.parametrize("fault", ["No space left", "Read-only", "Not a directory", f"{LIMIT} allows"])
def test_a_cache_that_cannot_be_written_is_only_a_warning(model, weight_cache, monkeypatch, caplog, fault):
    digest = load(model, placement=Placement((1,))).digest
    before = entries(weight_cache)
    if fault == "No space left":
        monkeypatch.setattr(os, "posix_fallocate", failing(errno.ENOSPC))
    elif fault == "Read-only":
        monkeypatch.setattr(Path, "mkdir", failing(errno.EROFS))
    elif fault == "Not a directory":
        monkeypatch.setenv("GEMMA_SERVE_CACHE", str(model))
    else:
        monkeypatch.setenv(LIMIT, "0.0001")
    assert load(model).digest == digest
    (warning,) = caplog.messages
    assert fault in warning
    assert set(weight_cache.glob("*.pa*")) == before


def test_a_read_only_cache_is_still_read(model, monkeypatch, packings):
    load(model)
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    monkeypatch.setattr(Path, "mkdir", failing(errno.EROFS))
    load(model)
    assert len(packings) == 1


@pytest.mark.parametrize("limit", ["lots", "-1", "nan"])
def test_a_bad_limit(model, monkeypatch, limit):
    monkeypatch.setenv(LIMIT, limit)
    with pytest.raises(ModelError, match=f"{LIMIT} is '{limit}'"):
        load(model)
