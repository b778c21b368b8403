"""What a careless client sends: each is within the stated limits or just past them, and costs all it can."""

import asyncio
import base64
import io
import json
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

CHAT = "/v1/chat/completions"
PAUSE_S = 1.0  # between the rounds of one habit, as a client that retries would wait


class Careless:
    """Each habit is repeated, and all at once. `outcomes` counts each one's statuses."""

    def __init__(self, port: int, key: str, context: int) -> None:
        self.outcomes: dict[str, Counter[object]] = {}
        self._port = port
        self._headers = {"x-api-key": key}
        self._chance = random.Random(0)
        dots = [_file(Image.new("RGB", (1, 1), (shade, 0, 0)), "PNG") for shade in range(16)]
        photo = _chat(_pictures(_photo()))
        clear = _file(Image.new("RGBA", (8900, 8900), (0, 0, 255, 128)), "PNG")
        branches = [{"const": number} for number in range(2000)]
        union = {"properties": {"a": {"description": "word " * 4000, "anyOf": branches}}}
        words = [{"role": "user", "content": "word " * (context // 10)}]
        # The body of each, how many are sent at once, and after how many seconds their clients hang up.
        self._habits: dict[str, tuple[bytes, int, float]] = {
            "3 dots, 128 choices": (_chat(_pictures(*dots[:3]), n=128), 1, 60),
            "16 dots, 32 choices": (_chat(_pictures(*dots), n=32), 1, 60),
            "120 photos": (photo, 120, 60),
            "100 photos, hung up on": (photo, 100, 2),
            "a clear PNG of 8,900 x 8,900": (_chat(_pictures(clear)), 1, 120),
            "8 chats of 2,001 messages": (_chat(_messages(2001)), 8, 60),
            "2,101 messages": (_chat(_messages(2101)), 1, 60),
            "2,000 parallel calls": (_chat(_parallel_calls(2000), tools=[_tool({})]), 1, 60),
            "a million empty blocks": (_chat(_empty_blocks(1_000_000)), 1, 60),
            "250,000 empty blocks": (_chat(_empty_blocks(250_000)), 1, 60),
            "a description beside a union": (_chat(_messages(1), tools=[_tool(union)]), 1, 60),
            "256 long replies": (_chat(_messages(1), max_tokens=1000, ignore_eos=True), 256, 60),
            "16 long prompts": (_chat(words), 16, 60),
        }

    async def run(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._repeat("8 stalled uploads", self._stall, 8))
            for name, (body, count, patience_s) in self._habits.items():
                group.create_task(self._repeat(name, self._sender(body, patience_s), count))

    async def _repeat(self, name: str, send: Callable[[], Awaitable[object]], count: int) -> None:
        outcomes = self.outcomes[name] = Counter()

        async def send_and_count() -> None:
            outcomes.update([await send()])

        while True:
            await asyncio.gather(*(send_and_count() for _ in range(count)))
            await asyncio.sleep(PAUSE_S)

    def _sender(self, body: bytes, patience_s: float) -> Callable[[], Awaitable[object]]:
        async def send() -> object:
            """With a salt of its own, so that nothing of it is known."""
            salt = b'{"cache_salt": "%016x",' % self._chance.getrandbits(64)
            return await self._post([salt, memoryview(body)[1:]], len(salt) + len(body) - 1, patience_s)

        return send

    async def _stall(self) -> object:
        return await self._post([b"{"], 30 << 20, 60)

    async def _post(self, parts: list[bytes | memoryview], length: int, patience_s: float) -> object:
        """Over a bare socket, since the body may stop short, and since this process shares the cores."""
        headers = self._headers | {"host": "localhost", "content-length": str(length)}
        head = f"POST {CHAT} HTTP/1.1\r\n" + "".join(
            f"{name}: {value}\r\n" for name, value in headers.items()
        )
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)

        async def write() -> None:
            writer.write(f"{head}\r\n".encode())
            with suppress(ConnectionError):
                for part in parts:
                    for start in range(0, len(part), 1 << 18):
                        writer.write(part[start : start + (1 << 18)])
                        await writer.drain()

        writing = asyncio.create_task(write())
        try:
            async with asyncio.timeout(patience_s):
                return int((await reader.readuntil(b"\r\n")).split()[1])
        except TimeoutError:
            return "hung up"
        except (ConnectionError, asyncio.IncompleteReadError):
            return "cut off"
        finally:
            writing.cancel()
            writer.transport.abort()


def _chat(messages: list[dict[str, Any]], **fields: Any) -> bytes:
    return json.dumps({"messages": messages, "max_tokens": 4} | fields, separators=(",", ":")).encode()


def _file(image: Image.Image, format: str) -> bytes:
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


def _photo() -> bytes:
    """Of 12 million pixels and about 3 MB, as from a phone."""
    noise = np.random.default_rng(0).integers(0, 256, (750, 1000, 3), np.uint8)
    return _file(Image.fromarray(noise).resize((4000, 3000)), "JPEG")


def _pictures(*files: bytes) -> list[dict[str, Any]]:
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}]


def _messages(count: int) -> list[dict[str, Any]]:
    return [{"role": "assistant" if number % 2 else "user", "content": "a"} for number in range(count)]


def _parallel_calls(count: int) -> list[dict[str, Any]]:
    calls = [{"id": str(number), "function": {"name": "f"}} for number in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "a"} for call in calls]
    return [*_messages(1), {"role": "assistant", "tool_calls": calls}, *results]


def _empty_blocks(count: int) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "text", "text": ""}] * count}]


def _tool(parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}
