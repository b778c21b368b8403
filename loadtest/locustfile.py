"""Four scenarios against a running service. Name those to run, or none for all but Overload:

    locust -f loadtest/locustfile.py --headless --users 8 --spawn-rate 8 --run-time 30s --stop-timeout 60 Chat

Besides each request, the table has rows for the time to the first token and between tokens. The exit status
is 1 if a request failed or an objective was missed. A stream that ends without [DONE] has failed.
"""

import json
import random
import sys
import time
from argparse import ArgumentParser
from itertools import islice
from typing import Any

from locust import HttpUser, events, task
from locust.env import Environment

TOPICS = ["tides", "volcanoes", "bread", "chess", "glaciers", "printing", "bees", "bridges"]
HANDBOOK = " ".join(f"Rule {n}: when asked about {TOPICS[n % 8]}, give {n + 2} facts." for n in range(64))
FIRST_TOKEN = "first token"
BETWEEN_TOKENS = "between tokens"


@events.init_command_line_parser.add_listener
def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="", help="needed only if the service has several")
    parser.add_argument("--max-tokens", type=int, default=32, help="the length of every reply")
    parser.add_argument("--first-token-ms", type=float, help="objective: the most at the 95th percentile")
    parser.add_argument("--between-tokens-ms", type=float, help="objective: the most at the 95th percentile")
    parser.add_argument("--tokens-per-second", type=float, help="objective: the least, over all users")
    parser.add_argument("--refusal-ms", type=float, default=5000, help="objective: the most that a 429 takes")


@events.quitting.add_listener
def judge(environment: Environment, **_: Any) -> None:
    stats = environment.stats
    options = environment.parsed_options
    if options is None or options.worker:
        return
    first, between = (stats.get(name, "token") for name in (FIRST_TOKEN, BETWEEN_TOKENS))
    seconds = (stats.last_request_timestamp or 0) - stats.start_time
    figures = [  # name, value, objective, and whether more is better
        ("first token, p95 ms", first.get_response_time_percentile(0.95), options.first_token_ms, False),
        (
            "between tokens, p95 ms",
            between.get_response_time_percentile(0.95),
            options.between_tokens_ms,
            False,
        ),
        ("tokens per second", first.total_content_length / seconds, options.tokens_per_second, True),
        ("slowest refusal, ms", stats.get("refusal", "429").max_response_time, options.refusal_ms, False),
    ]
    failed = stats.total.num_failures > 0 or first.num_requests == 0
    for name, value, objective, more_is_better in figures:
        missed = objective is not None and (value < objective if more_is_better else value > objective)
        print(f"{name}: {value:.0f}" + (f", which misses {objective:g}" if missed else ""), file=sys.stderr)
        failed |= missed
    if failed:
        environment.process_exit_code = 1


class Client(HttpUser):
    abstract = True
    host = "http://127.0.0.1:8000"
    expects_refusals = False

    def stream(self, route: str, **fields: Any) -> None:
        options = self.environment.parsed_options
        body = {"model": options.model, "max_tokens": options.max_tokens, "ignore_eos": True, **fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started = time.perf_counter()
        with self.client.post(
            route, json=body, name=type(self).__name__, stream=True, catch_response=True
        ) as response:
            if response.status_code == 429 and self.expects_refusals:
                response.success()
                response.request_meta.update(request_type="429", name="refusal")
                time.sleep(float(response.headers["retry-after"]))
            if response.status_code != 200:
                return
            data = (line[6:] for line in response.iter_lines(chunk_size=None) if line.startswith(b"data: "))
            lines = list(islice(data, 1))
            first_ms = _ms_since(started)
            lines += data
            total_ms = response.request_meta["response_time"] = _ms_since(started)
            if lines[-1:] != [b"[DONE]"]:
                error = json.loads(lines[-1]).get("error") if lines else None
                response.failure(error["message"] if error else "the stream ended early")
            elif (tokens := json.loads(lines[-2])["usage"]["completion_tokens"]) != options.max_tokens:
                response.failure("the reply has the wrong length")
            else:
                self._record(FIRST_TOKEN, first_ms, tokens)
                self._record(BETWEEN_TOKENS, (total_ms - first_ms) / max(1, tokens - 1), 0)

    def _record(self, name: str, milliseconds: float, tokens: int) -> None:
        self.environment.events.request.fire(
            request_type="token", name=name, response_time=milliseconds, response_length=tokens
        )


class Chat(Client):
    @task
    def ask(self) -> None:
        self.stream("/v1/chat/completions", messages=[{"role": "user", "content": _question()}])


class Completion(Client):
    @task
    def complete(self) -> None:
        self.stream("/v1/completions", prompt=f"A short history of {random.choice(TOPICS)}:")


class SharedPrefix(Client):
    """One system prompt of about a thousand tokens, and short questions."""

    @task
    def ask(self) -> None:
        messages = [{"role": "system", "content": HANDBOOK}, {"role": "user", "content": _question()}]
        self.stream("/v1/chat/completions", messages=messages)


class Overload(Completion):
    """Run it with more users than the queue holds. A 429 is right if it is quick; nothing else may fail."""

    expects_refusals = True
    weight = int("Overload" in sys.argv)


def _question() -> str:
    return f"Tell me about {random.choice(TOPICS)} in {random.randrange(1500, 2000)}."


def _ms_since(started: float) -> float:
    return 1000 * (time.perf_counter() - started)
