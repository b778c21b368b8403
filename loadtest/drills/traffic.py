"""Seeded streams whose text is checked against an undisturbed run."""

import asyncio
import io
import itertools
import random
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from loadtest.drills.mix import COMPLETIONS, TRANSCRIPTIONS, Json, Request, mixed_requests
from loadtest.drills.replies import FAILED, reply_of
from loadtest.drills.running import repeating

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
# Words of a 429 that tell which limit was reached, since the protocols have no code in common.
LIMITS = ("requests under way", "tokens a minute", "full queue", "router's memory")


@dataclass
class Traffic:
    http: aiohttp.ClientSession
    model: str
    max_tokens: int
    port: int = 0
    mixed: list[Request] = field(default_factory=list)  # sent in place of plain completions
    is_cold: bool = False  # each request has a salt of its own, and so finds nothing cached
    keys: Sequence[str] = ()  # for the clients in turn, which then try again after a 429
    expected: list[str] = field(default_factory=list)
    identical: Counter[int] = field(default_factory=Counter)  # by the request's number
    refusals: Counter[tuple[str, str]] = field(default_factory=Counter)  # by key and limit
    faults: list[str] = field(default_factory=list)

    async def mix(self) -> None:
        async with self.http.get("/v1/models", raise_for_status=True) as response:
            models = {entry["id"]: entry for entry in (await response.json())["data"]}
        self.mixed = mixed_requests(self.body(0), models)

    async def learn(self) -> None:
        self.expected = list(await asyncio.gather(*map(self.read, range(len(self.mixed or TOPICS)))))
        self.faults += [text for text in self.expected if text.startswith(FAILED)]

    def body(self, number: int) -> Json:
        return {
            "model": self.model,
            "prompt": f"A note on {TOPICS[number % len(TOPICS)]}:",
            "seed": number,
            "max_tokens": self.max_tokens,
            "ignore_eos": True,
        }

    async def read(self, number: int, key: str = "") -> str:
        route, body = self.mixed[number] if self.mixed else (COMPLETIONS, self.body(number))
        salt = uuid.uuid4().hex if self.is_cold else ""
        return reply_of(route, *await self.post(route, body | {"stream": True, "cache_salt": salt}, key))

    async def post(self, route: str, body: Json, key: str = "") -> tuple[int, str]:
        """With no `key`, it has any that the session has."""
        headers = {"x-api-key": key} if key else {}
        while True:
            content: Json = {"data": _form(body)} if route == TRANSCRIPTIONS else {"json": body}
            async with self.http.post(route, headers=headers, **content) as response:
                text = await response.text()
            if response.status != 429 or not self.keys:
                return response.status, text
            self.count_refusal(response.request_info.headers["x-api-key"], text)
            await asyncio.sleep(int(response.headers["retry-after"]))

    def count_refusal(self, key: str, message: str) -> None:
        self.refusals.update((key, limit) for limit in LIMITS if limit in message)

    async def repeat(self, number: int, key: str) -> None:
        self.check(number, await self.read(number, key))

    def check(self, number: int, reply: str, *others: str) -> None:
        """`others` are as right as the one that is expected."""
        if reply in (self.expected[number], *others):
            self.identical[number] += 1
        else:
            self.faults.append(f"request {number}: {reply[:500]}")

    @asynccontextmanager
    async def flowing(self, clients: int, leaving: float = 0) -> AsyncIterator[None]:
        """Clients that repeat the learnt requests. A share `leaving` of them are hung up on."""
        stopping = False

        async def client(chance: random.Random, key: str) -> None:
            while not stopping:
                number = chance.randrange(len(self.expected))
                if chance.random() < leaving:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self.repeat(number, key), chance.uniform(0, 2))
                else:
                    await self.repeat(number, key)

        keys = itertools.cycle(self.keys or [""])
        async with asyncio.TaskGroup() as group:
            for seed in range(clients):
                group.create_task(client(random.Random(seed), next(keys)))
            yield
            stopping = True

    def watching_counters(self) -> AbstractAsyncContextManager[None]:
        before = dict.fromkeys(("vllm:generation_tokens_total", "vllm:num_preemptions_total"), 0.0)

        async def look() -> None:
            for name in before:
                if (now := await self.metric(name)) < before[name]:
                    self.faults.append(f"{name} fell from {before[name]:.0f} to {now:.0f}")
                before[name] = now

        return repeating(look, pause_s=2)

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
            f"{self.identical.total()} streams identical to the undisturbed run, {len(self.faults)} not",
            *self.faults[:3],
            sep="\n",
        )
        return bool(self.identical) and not self.faults


def _form(body: Json) -> Json:
    return {name: str(value) for name, value in body.items()} | {"file": io.BytesIO(body["file"])}


def session(port: int, host: str = "127.0.0.1") -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(total=None, sock_read=600)
    return aiohttp.ClientSession(f"http://{host}:{port}", connector=connector, timeout=timeout)
