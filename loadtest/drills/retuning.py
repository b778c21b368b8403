"""Traffic during which an adapter is replaced, by a change of the config and a SIGHUP."""

import argparse
import asyncio
import json
import signal
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import yaml

from gemma_engine.loading import Checkpoint
from loadtest.drills.adapters import write_adapter
from loadtest.drills.mix import COMPLETIONS
from loadtest.drills.service import config_of
from loadtest.drills.traffic import Traffic
from serve_app.cli import serve

RETUNED = "retuned"
PATIENCE_S = 600


class Config:
    """The flags of `gemma-serve serve` as a file, since only a file can gain an adapter."""

    def __init__(self, flags: list[str], base: Checkpoint, folder: Path) -> None:
        parser = argparse.ArgumentParser()
        serve.add_parser(parser.add_subparsers())
        settings = serve.read_settings(parser.parse_args(["serve", *flags]))
        self.path = folder / "config.yaml"
        self._settings = settings.model_dump(mode="json", exclude_unset=True)
        self._versions = [
            write_adapter(folder / f"{RETUNED}-{seed}", base, seed, size=0.05) for seed in (0, 1)
        ]
        self._write()

    def choose_adapter(self, version: int) -> None:
        self._settings["models"][0].setdefault("adapters", {})[RETUNED] = str(self._versions[version])
        self._write()

    def _write(self) -> None:
        self.path.write_text(yaml.safe_dump(config_of(self._settings)))


@dataclass(kw_only=True)
class RetunedTraffic(Traffic):
    """The adapter has two versions in turn. A reply must be that of one which held while it was asked for."""

    server: psutil.Process
    config: Config
    other: list[str] = field(default_factory=list)  # as `expected`, with the version that does not hold now
    num_changes: int = 0
    is_changing: bool = False

    async def learn(self) -> None:
        await super().learn()
        await self.retune()
        await super().learn()

    async def repeat(self, number: int, key: str) -> None:
        before = self.num_changes
        reply = await self.read(number, key)
        if self.is_changing or self.num_changes != before:
            self.check(number, reply, self.other[number])
        else:
            self.check(number, reply)

    async def retune(self) -> None:
        """The first call adds the adapter."""
        old = await self._fingerprint()
        self.is_changing = True
        self.config.choose_adapter(self.num_changes % 2)
        self.server.send_signal(signal.SIGHUP)
        async with asyncio.timeout(PATIENCE_S):
            while await self._fingerprint() == old:
                await asyncio.sleep(0.5)
        self.expected, self.other = self.other, self.expected
        self.num_changes += 1
        self.is_changing = False

    async def _fingerprint(self) -> str | None:
        """None while there is no such adapter."""
        status, text = await self.post(COMPLETIONS, {"model": RETUNED, "prompt": "a", "max_tokens": 1})
        if status not in (200, 404):
            raise RuntimeError(f"the adapter gave a {status}: {text}")
        return json.loads(text).get("system_fingerprint")
