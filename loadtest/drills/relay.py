"""How many tokens a second one router relays: python -m loadtest.drills.relay

The replica's engine computes nothing, and gives each stream 20 tokens a second, as a busy real one might.
"""

import asyncio
import time
from typing import Any

import psutil

from deployments.ray_adapter.application import assemble
from deployments.ray_adapter.local_cluster import LocalCluster
from deployments.router.listener import free_port
from deployments.settings import Address, ModelSettings, Settings
from gemma_engine.core.card import ModelCard
from gemma_engine.loading import open_checkpoint
from gemma_engine.types import Defaults, EngineStats, Request, TokenEvent
from loadtest.drills.service import serve_replicas
from loadtest.drills.traffic import Traffic, session
from serve_app.api import create_app

STEP_S = 0.05
REPLY_TOKENS = 200


class IdleEngine:
    card = ModelCard(
        open_checkpoint("random:270m").tokenizer,
        512,
        4096,
        Defaults(),
        frozenset(),
        "q8",
        "none",
        "idle",
    )
    stats = EngineStats(0, 0, 0, 0, 0)
    progress = 0
    prompt_progress = ()

    def __init__(self, _: ModelSettings) -> None:
        self._left: dict[str, int] = {}

    @property
    def busy(self) -> bool:
        return bool(self._left)

    def cached_marks(self) -> set[int]:
        return set()

    def cap_memory(self, memory: int | None) -> None:
        pass

    def add(self, request: Request) -> None:
        self._left[request.id] = request.max_tokens

    def abort(self, request_id: str) -> None:
        self._left.pop(request_id, None)

    def step(self) -> list[TokenEvent]:
        time.sleep(STEP_S)
        events = [
            TokenEvent(id, [300], finish_reason=None if left > 1 else "length")
            for id, left in self._left.items()
        ]
        self._left = {id: left - 1 for id, left in self._left.items() if left > 1}
        return events


def build(settings: Settings) -> Any:
    return assemble(settings, create_app, IdleEngine)  # type: ignore[arg-type]


async def measure(port: int) -> None:
    async with session(port) as http:
        traffic = Traffic(http, "idle", REPLY_TOKENS)
        await traffic.wait_for("gemma:replicas", 1)
        [router] = serve_replicas(psutil.Process(), "Router")
        print("| streams | tokens/s | router's share of a core |\n|---|---|---|")
        for streams in (100, 400, 1600):
            router.cpu_percent()
            start = time.perf_counter()
            texts = await asyncio.gather(*map(traffic.read, range(streams)))
            rate = streams * REPLY_TOKENS / (time.perf_counter() - start)
            share = router.cpu_percent()
            whole = IdleEngine.card.tokenizer.decode([300] * REPLY_TOKENS)
            if not all(whole in text for text in texts):
                raise SystemExit("a stream was not relayed whole")
            print(f"| {streams} | {rate:,.0f} | {share:.0f}% |")


def main() -> None:
    address = Address(port=free_port())
    settings = Settings(models=[ModelSettings(model="idle", max_batch=4096)], listen=address)
    with LocalCluster("loadtest.drills.relay:build") as cluster:
        if "ready" in cluster.stages(settings):
            asyncio.run(measure(address.port))


if __name__ == "__main__":
    main()
