"""Seeded streams whose text is checked against an undisturbed run."""

import asyncio
import json
import random
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from loadtest.drills.mix import Request, mixed_requests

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
_ENDS = ("[DONE]", "message_stop", "response.completed", "response.incomplete")


@dataclass
class Traffic:
    http: aiohttp.ClientSession
    model: str
    max_tokens: int
    port: int = 0
    mixed: list[Request] = field(default_factory=list)  # sent in place of plain completions
    is_cold: bool = False  # each request has a salt of its own, and so finds nothing cached
    expected: list[str] = field(default_factory=list)
    identical: int = 0
    faults: list[str] = field(default_factory=list)

    async def mix(self) -> None:
        async with self.http.get("/v1/models", raise_for_status=True) as response:
            models = {entry["id"]: entry for entry in (await response.json())["data"]}
        adapters = [name for name, entry in models.items() if entry.get("parent") == self.model]
        self.mixed = mixed_requests(self.body(0), models[self.model], adapters)

    async def learn(self) -> None:
        self.expected = list(await asyncio.gather(*map(self.read, range(len(self.mixed or TOPICS)))))
        self.faults += [text for text in self.expected if text.startswith("(failed")]

    def body(self, number: int) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": f"A note on {TOPICS[number % len(TOPICS)]}:",
            "seed": number,
            "max_tokens": self.max_tokens,
            "ignore_eos": True,
        }

    async def read(self, number: int) -> str:
        route, body = self.mixed[number] if self.mixed else ("/v1/completions", self.body(number))
        salt = uuid.uuid4().hex if self.is_cold else ""
        async with self.http.post(route, json=body | {"stream": True, "cache_salt": salt}) as response:
            text = await response.text()
        events = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        if not events or not any(end in events[-1] for end in _ENDS):
            return f"(failed with {response.status}: {text[-400:]})"
        parts: dict[str, Any] = {}
        for event in events[:-1]:
            for name, piece in _pieces(json.loads(event)):
                parts[name] = _joined(parts.get(name), piece)
        return json.dumps(parts, sort_keys=True)

    def check(self, number: int, reply: str) -> None:
        if reply == self.expected[number]:
            self.identical += 1
        else:
            self.faults.append(reply[:500])

    @asynccontextmanager
    async def flowing(self, clients: int, leaving: float = 0) -> AsyncIterator[None]:
        """Clients that repeat the learnt requests. A share `leaving` of them are hung up on."""
        stopping = False

        async def client(chance: random.Random) -> None:
            while not stopping:
                number = chance.randrange(len(self.expected))
                try:
                    async with asyncio.timeout(chance.uniform(0, 2) if chance.random() < leaving else None):
                        text = await self.read(number)
                except TimeoutError:
                    continue
                self.check(number, text)

        async with asyncio.TaskGroup() as group:
            for seed in range(clients):
                group.create_task(client(random.Random(seed)))
            yield
            stopping = True

    @asynccontextmanager
    async def watching_counters(self) -> AsyncIterator[None]:
        async def watch(name: str) -> None:
            before = 0.0
            while True:
                if (now := await self.metric(name)) < before:
                    self.faults.append(f"{name} fell from {before:.0f} to {now:.0f}")
                before = now
                await asyncio.sleep(2)

        async with asyncio.TaskGroup() as group:
            names = ("vllm:generation_tokens_total", "vllm:num_preemptions_total")
            watchers = [group.create_task(watch(name)) for name in names]
            yield
            for watcher in watchers:
                watcher.cancel()

    async def metric(self, name: str, **labels: str) -> float:
        async with self.http.get("/metrics", raise_for_status=True) as response:
            families = text_string_to_metric_families(await response.text())
        samples = (sample for family in families for sample in family.samples)
        wanted = (labels | {"model_name": self.model}).items()
        return sum(each.value for each in samples if each.name == name and wanted <= each.labels.items())

    async def wait_for(self, name: str, value: float, seconds: float = 300) -> None:
        async with asyncio.timeout(seconds):
            while await self.metric(name) != value:
                await asyncio.sleep(0.5)

    def verdict(self) -> bool:
        print(
            f"{self.identical} streams identical to the undisturbed run, {len(self.faults)} not",
            *self.faults[:3],
            sep="\n",
        )
        return self.identical > 0 and not self.faults


def _pieces(event: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What an event adds to each part of a reply, in any of the protocols."""
    for choice in event.get("choices", ()):
        yield f"choice {choice.pop('index')}", choice
    if delta := event.get("delta"):
        if isinstance(delta, dict):  # Anthropic's repeats its type
            delta.pop("type", None)
        yield f"{event['type']} {event.get('index', event.get('output_index'))}", delta


def _joined(earlier: Any, later: Any) -> Any:
    """Two chunks as one, since where a stream is cut into chunks may differ."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(earlier, dict):
        return {key: _joined(earlier.get(key), later.get(key)) for key in earlier | later}
    return earlier + later


def session(port: int, host: str = "127.0.0.1") -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(total=None, sock_read=600)
    return aiohttp.ClientSession(f"http://{host}:{port}", connector=connector, timeout=timeout)
