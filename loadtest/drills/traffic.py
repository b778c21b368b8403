"""Seeded streams whose text is checked against an undisturbed run."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

TOPICS = (
    "the sea",
    "un caf\u00e9",
    "\u6771\u4eac",
    "chess",
    "bees \U0001f41d",
    "old maps",
    "rain",
    "a red kite",
)


@dataclass
class Traffic:
    http: aiohttp.ClientSession
    model: str
    max_tokens: int
    expected: list[str] = field(default_factory=list)
    identical: int = 0
    faults: list[str] = field(default_factory=list)

    async def learn(self) -> None:
        self.expected = list(await asyncio.gather(*map(self.read, range(len(TOPICS)))))

    def body(self, number: int) -> dict[str, Any]:
        prompt = f"A note on {TOPICS[number % len(TOPICS)]}:"
        return {
            "model": self.model,
            "prompt": prompt,
            "seed": number,
            "max_tokens": self.max_tokens,
            "ignore_eos": True,
        }

    async def read(self, number: int) -> str:
        async with self.http.post("/v1/completions", json=self.body(number) | {"stream": True}) as response:
            *events, last = (await response.text()).strip().split("\n\n")
        if last != "data: [DONE]":
            return f"(failed with {response.status}: {last})"
        return "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events)

    @asynccontextmanager
    async def flowing(self, clients: int, leaving: float = 0) -> AsyncIterator[None]:
        """Clients that repeat the learnt requests. A share `leaving` of them are hung up on."""
        stopping = False

        async def client(chance: random.Random) -> None:
            while not stopping:
                number = chance.randrange(len(TOPICS))
                try:
                    async with asyncio.timeout(chance.uniform(0, 2) if chance.random() < leaving else None):
                        text = await self.read(number)
                except TimeoutError:
                    continue
                if text == self.expected[number]:
                    self.identical += 1
                else:
                    self.faults.append(text)

        async with asyncio.TaskGroup() as group:
            for seed in range(clients):
                group.create_task(client(random.Random(seed)))
            yield
            stopping = True

    async def metric(self, name: str) -> float:
        async with self.http.get("/metrics", raise_for_status=True) as response:
            families = text_string_to_metric_families(await response.text())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels["model_name"] == self.model)

    async def wait_for(self, name: str, value: float, seconds: float = 300) -> None:
        async with asyncio.timeout(seconds):
            while True:
                with suppress(aiohttp.ClientResponseError):  # a scrape fails while a router is being replaced
                    if await self.metric(name) == value:
                        return
                await asyncio.sleep(0.5)

    def verdict(self) -> bool:
        print(
            f"{self.identical} streams identical to the undisturbed run, {len(self.faults)} not",
            *self.faults[:3],
            sep="\n",
        )
        return self.identical > 0 and not self.faults


def session(port: int) -> aiohttp.ClientSession:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None, sock_read=600)
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=timeout)
