"""A container's limits, which the usual counts of cores and memory ignore. Reads cgroup v1 and v2."""

from collections.abc import Iterator
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> float | None:
    """In cores."""
    quotas = []
    for folder in _folders("cpu", root):
        in_v1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        words = _words(folder / "cpu.max") or in_v1
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limit(root: Path = Path("/")) -> int | None:
    """In bytes."""
    return min((limit for limit, _ in _memory_limits(root)), default=None)


def memory_left(root: Path = Path("/")) -> int | None:
    """In bytes. The page cache is not counted as used, since it gives way."""
    left = []
    for limit, folder in _memory_limits(root):
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        left.append(limit - int(stat.get("anon") or stat.get("total_rss") or 0))
    return min(left, default=None)


def _memory_limits(root: Path) -> Iterator[tuple[int, Path]]:
    # Past `high` a process is not killed, but loses its mapped weights and is throttled.
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    for folder in _folders("memory", root):
        if limits := [int(word) for name in names for word in _words(folder / name) if word.isdigit()]:
            yield min(limits), folder


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and all above it: the tightest limit holds."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if group and (controllers == "" or controller in controllers.split(",")):
            path = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (path, *path.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
