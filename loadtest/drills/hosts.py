"""Several hosts on one machine, each with a network namespace and a folder of its own.

They hang on a bridge in a further namespace, which has no way out. It and its processes end with the drill.
"""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

SUBNET = "10.77.0"
_INSIDE = "GEMMA_SERVE_DRILL_IS_ISOLATED"
_CUT_OFF = """table inet cut {
    chain in { type filter hook input priority 0; iifname eth0 drop; }
    chain out { type filter hook output priority 0; oifname eth0 drop; }
}"""


def enter_private_network(*arguments: str) -> None:
    """Run Python again with these arguments, inside it. Returns only there."""
    if _INSIDE not in os.environ:
        if missing := [
            tool for tool in ("unshare", "nsenter", "ip", "nft", "taskset") if not shutil.which(tool)
        ]:
            raise SystemExit(f"Install util-linux, iproute2 and nftables: there is no {', '.join(missing)}.")
        flags = ["--map-root-user"] if os.getuid() else []
        flags += ["--net", "--pid", "--kill-child", "--mount-proc"]
        os.execvpe("unshare", ["unshare", *flags, sys.executable, *arguments], os.environ | {_INSIDE: "1"})
    _ip([], "link set lo up", "link add lan up type bridge", f"address add {SUBNET}.254/24 dev lan")


class Host:
    """`home` is the same path on every host, and `folder` is what this one finds there."""

    def __init__(self, name: str, number: int, root: Path, cpus: str) -> None:
        self.name = name
        self.address = f"{SUBNET}.{number}"
        self.folder = root / name
        self.home = root / "home"
        for folder in (self.folder / "tmp", self.home):
            folder.mkdir(parents=True, exist_ok=True)
        # It stands for the hardware: the namespaces last while it does.
        setup = f"hostname {name} && mount --bind {self.folder} {self.home} && echo && exec sleep infinity"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", setup], stdout=subprocess.PIPE
        )
        if not (self._holder.stdout and self._holder.stdout.readline()):
            raise SystemExit("cannot make a host's namespaces")
        pid = self._holder.pid
        self._enter = ["nsenter", f"--target={pid}", "--net", "--mount", "--uts", "taskset", "-c", cpus]
        _ip([], f"link add {name} type veth peer name eth0 netns {pid}", f"link set {name} master lan up")
        _ip(self._enter, "link set lo up", "link set eth0 up", f"address add {self.address}/24 dev eth0")

    async def gemma_serve(self, command: str) -> int:
        """Run it as an operator who has logged in to this host would, and give its exit status."""
        own = {"HOME": str(self.home), "TMPDIR": str(self.home / "tmp"), "PATH": os.environ["PATH"]}
        with (self.folder / "commands.log").open("a") as log:
            process = await asyncio.create_subprocess_exec(
                *(*self._enter, sys.executable, "-m", "serve_app.cli", *command.split()),
                env=own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return await process.wait()

    async def output_of(self, command: str) -> str:
        log = self.folder / "commands.log"
        before = log.stat().st_size
        await self.gemma_serve(command)
        return log.read_bytes()[before:].decode()

    def processes(self) -> list[psutil.Process]:
        found = []
        own = _network_of(self._holder.pid)
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != self._holder.pid and _network_of(process.pid) == own:
                    found.append(process)
        return found

    def signal(self, number: int) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def cut_off(self) -> None:
        subprocess.run([*self._enter, "nft", "-f", "-"], input=_CUT_OFF, text=True, check=True)

    def reconnect(self) -> None:
        subprocess.run([*self._enter, "nft", "delete", "table", "inet", "cut"], check=True)


def _network_of(pid: int) -> Path:
    return Path(f"/proc/{pid}/ns/net").readlink()


def _ip(enter: list[str], *commands: str) -> None:
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
