"""Streamed chats and plain completions against a running service.

    locust -f loadtest/locustfile.py --headless --users 8 --spawn-rate 8 --run-time 30s --stop-timeout 60

It exits non-zero if any request failed. A stream that ends without [DONE] has failed.
"""

import json
import random
import time
from argparse import ArgumentParser
from typing import Any

from locust import HttpUser, events, task

TOPICS = ["tides", "volcanoes", "bread", "chess", "glaciers", "printing", "bees", "bridges"]


@events.init_command_line_parser.add_listener
def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="", help="needed only if the service has several")
    parser.add_argument("--max-tokens", type=int, default=32, help="the length of every reply")


class Client(HttpUser):
    host = "http://127.0.0.1:8000"

    @task
    def complete(self) -> None:
        body = self._body(prompt=f"A short history of {random.choice(TOPICS)}:")
        with self.client.post("/v1/completions", json=body, catch_response=True) as response:
            if response.ok and response.json()["usage"]["completion_tokens"] != body["max_tokens"]:
                response.failure("the reply has the wrong length")

    @task
    def chat(self) -> None:
        message = {"role": "user", "content": f"Tell me about {random.choice(TOPICS)}."}
        body = self._body(messages=[message], stream=True)
        started = time.perf_counter()
        with self.client.post(
            "/v1/chat/completions", json=body, stream=True, catch_response=True
        ) as response:
            if not response.ok:
                return
            # The service sends its headers with the first token.
            self.environment.events.request.fire(
                request_type="TTFT", name="chat", response_time=_ms_since(started), response_length=0
            )
            lines = [line.removeprefix(b"data: ") for line in response.iter_lines(chunk_size=None) if line]
            response.request_meta["response_time"] = _ms_since(started)
            if lines[-1:] != [b"[DONE]"]:
                error = json.loads(lines[-1]).get("error") if lines else None
                response.failure(error["message"] if error else "the stream ended early")

    def _body(self, **fields: Any) -> dict[str, Any]:
        options = self.environment.parsed_options
        return {"model": options.model, "max_tokens": options.max_tokens, "ignore_eos": True} | fields


def _ms_since(started: float) -> float:
    return 1000 * (time.perf_counter() - started)
