"""The store's files: their format, their limits, and who can read them."""

import io
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gemma_engine.cache.store import Folder
from gemma_engine.cache.store.file import DamagedError, read_arrays, write_arrays
from gemma_engine.cache.store.folder import ABANDONED_S, KEPT_FREE_BYTES
from serve_app.cli import main

NAME = b"0123456789abcdef"
# The checksum is what `xxhsum -H2` gives for the four bytes before it.
FORMAT_1 = (
    b"GEMMA-KV\1\0\0\0\0\0\0\0"
    + NAME
    + b"\4\0\0\0\0\0\0\0"
    + b"abcd"
    + bytes.fromhex("8d6b60383dfa90c21be79eecd1b1353d")
)


def name(number):
    return bytes([number]) * 16


def put(folder, number, size=100, age=0):
    with folder.writing(name(number), size) as file:
        file.write(bytes(size))
    os.utime(folder._path_of(name(number)), (0, time.time() - age))


def held(folder):
    return [number for number in range(20) if folder._path_of(name(number)).exists()]


def read(data):
    return [each.tobytes() for each in read_arrays(io.BytesIO(data), NAME, 2, np.empty(2, np.uint8))]


def test_format_1_is_what_is_written_and_read():
    write_arrays(file := io.BytesIO(), NAME, 4, [np.frombuffer(each, np.uint8) for each in (b"ab", b"cd")])
    assert file.getvalue() == FORMAT_1
    assert read(FORMAT_1) == [b"ab", b"cd"]


def test_any_change_of_a_byte_or_of_the_length_is_noticed():
    places = range(len(FORMAT_1))
    changed = [FORMAT_1[:at] + bytes([FORMAT_1[at] ^ 3]) + FORMAT_1[at + 1 :] for at in places]
    for data in (*changed, *(FORMAT_1[:at] for at in places), FORMAT_1 + b"\0"):
        with pytest.raises(DamagedError):
            read(data)


def test_the_limit_counts_everyones_files_and_the_stalest_go_first(tmp_path):
    one, another = Folder(tmp_path, 1000), Folder(tmp_path, 1000)
    for number in range(9):
        put((one, another)[number % 2], number, age=100 - number)
    newer = one._path_of(name(0)).with_suffix(".kv2")
    newer.write_bytes(bytes(100))
    one.renew(name(0))
    put(one, 9, size=200)  # which leaves 900 bytes
    assert held(one) == [0, 4, 5, 6, 7, 8, 9]


def test_many_writers_never_pass_the_limit(tmp_path):
    def write(number):
        with Folder(tmp_path, 5000).writing(os.urandom(16), 100 + number):
            pass
        with (folder := Folder(tmp_path))._ledger():
            return sum(file.size for file in folder.files())

    with ThreadPoolExecutor(4) as threads:
        assert 4500 < max(threads.map(write, range(200))) <= 5000


@pytest.mark.parametrize("ledger", [b"", b"unknown", b"\xff" * 99])
def test_without_a_good_ledger_the_files_are_counted_again(tmp_path, ledger):
    folder = Folder(tmp_path, 250)
    put(folder, 0, age=2)
    put(folder, 1, age=1)
    (tmp_path / "gemma-prefixes" / "ledger").write_bytes(ledger)
    put(folder, 2)
    assert held(folder) == [1, 2]


def test_the_disk_keeps_room_for_others(tmp_path, monkeypatch):
    folder = Folder(tmp_path)
    for number in range(4):
        put(folder, number, age=10 - number)
    usage = shutil.disk_usage(tmp_path)._replace(free=KEPT_FREE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    put(folder, 4)
    assert held(folder) == [2, 3, 4]
    with pytest.raises(OSError, match="its disk is full"):
        put(folder, 5, size=301)


def test_what_has_expired_is_not_found_and_is_swept_with_what_was_abandoned(tmp_path):
    folder = Folder(tmp_path, most_seconds=3600)
    put(folder, 0, age=3601)
    put(folder, 1, age=3000)
    abandoned = folder._path_of(name(1)).with_suffix(".x.unfinished")
    abandoned.touch()
    os.utime(abandoned, (0, time.time() - ABANDONED_S))
    assert [folder.has(name(number)) for number in (0, 1)] == [False, True]
    (tmp_path / "gemma-prefixes" / "ledger").write_bytes(b"200 0 ")
    folder.sweep_if_due()
    assert (held(folder), abandoned.exists()) == ([1], False)


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), Folder(tmp_path).writing(NAME, 9):
        raise KeyError
    assert not list(Folder(tmp_path).files())


def test_only_its_owner_can_read_it_and_no_other_users_files_are_read(tmp_path, monkeypatch):
    (tmp_path / "gemma-prefixes").mkdir(0o777)
    put(folder := Folder(tmp_path), 0)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    with pytest.raises(PermissionError, match="another user"):
        folder.open(name(0))


def test_the_command_shows_and_clears_a_store_and_nothing_else(tmp_path, capsys):
    assert main(["prefix-store", "clear", str(tmp_path)]) == 1
    assert "there is no prefix store" in capsys.readouterr().err
    put(folder := Folder(tmp_path), 0)
    others = [tmp_path / "notes.kv", folder._path_of(name(0)).with_name("notes.kv")]
    for path in others:
        path.touch()
    for action, said in [("show", "1 file of 0.00 GiB"), ("clear", "Removed 1 file "), ("show", "empty")]:
        assert main(["prefix-store", action, str(tmp_path)]) == 0
        assert said in capsys.readouterr().out
    assert all(path.exists() for path in others)
