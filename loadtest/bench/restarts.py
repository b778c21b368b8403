"""How soon a long chat's next turn begins after a restart, with the prefix store and without.

python -m loadtest.bench.restarts MODEL.gguf --llama-server PATH

llama-server gets the same tokens, and its slot is saved and restored by hand. What either server has
stored is dropped from the page cache before the restart, so that it comes from the disk.
"""

import argparse
import json
import os
import random
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

from gemma_engine.system.topology import usable_cores
from loadtest import SERVE
from loadtest.bench.client import call
from loadtest.race.contenders import LLAMA, OURS, Launch, started

WORDS = ("the", "of", "river", "stone", "and", "a", "kite", "rose", "over", "hill", "we", "saw", "it", "fall")
REPLY_TOKENS = 16

Json = dict[str, Any]


class Reply(NamedTuple):
    seconds: float  # to its first token
    logprobs: list[Json]  # of each token


def turns(tokens: int) -> tuple[Json, Json]:
    """A word is a token in Gemma's vocabulary. The second turn adds a reply and a question of 50 each."""
    chance = random.Random(0)
    roles = ("user", "assistant", "user")
    texts = (" ".join(chance.choices(WORDS, k=count)) for count in (tokens, 50, 50))
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    return {"messages": messages[:1]}, {"messages": messages}


def stream(url: str, body: Json) -> Reply:
    body = body | {"stream": True, "seed": 0, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        chunks = [
            (time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")
        ]
    scored = (choice.get("logprobs") or {} for _, chunk in chunks for choice in chunk["choices"])
    return Reply(chunks[0][0] - start, [token for each in scored for token in each.get("content", ())])


def warm_up(url: str) -> None:
    call(f"{url}/v1/completions", {"prompt": "Hello", "max_tokens": 4})


def leave_on_disk(folder: Path) -> int:
    """Gives the bytes that are there."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in paths)


def measure_ours(model: str, first: Json, second: Json, logs: Path) -> list[list[int]]:
    """Gives the tokens of both turns."""
    store = logs / "store"
    command = *SERVE, "--model", model
    with_store = Launch(OURS, (*command, "--prefix-store", str(store)))
    with started(with_store, logs) as server:
        tokens = [call(f"{server.url}/v1/chat/render", turn)[0]["tokens"] for turn in (first, second)]
        call(f"{server.url}/v1/chat/completions", first | {"max_tokens": 1})
    print(
        f"Turns of {len(tokens[0]):,} and {len(tokens[1]):,} tokens. {leave_on_disk(store) >> 20} MiB stored."
    )
    replies = []
    for launch in (with_store, Launch(OURS, command)):
        with started(launch, logs) as server:
            warm_up(server.url)
            replies.append(
                stream(f"{server.url}/v1/chat/completions", second | {"logprobs": True, "top_logprobs": 5})
            )
    loaded, computed = replies
    print(f"gemma-serve: {loaded.seconds:.2f} s with the store, {computed.seconds:.2f} s without")
    if not computed.logprobs or loaded.logprobs != computed.logprobs:
        raise SystemExit("The replies differ.")
    print(
        f"That is {computed.seconds / loaded.seconds:.1f} times sooner, with identical tokens and logprobs."
    )
    return tokens


def measure_llama(program: str, model: str, first: list[int], second: list[int], logs: Path) -> None:
    (slots := logs / "slots").mkdir()
    sizes = "--parallel", "1", "--ctx-size", str(len(second) + 256), "--threads", str(usable_cores())
    # Without --swa-full, it reads all of a restored prompt again if the model has windows.
    restoring = "--slot-save-path", str(slots), "--swa-full"
    launch = Launch(LLAMA, (program, "--model", model, *sizes, *restoring, "--offline"))
    with started(launch, logs) as server:
        _, reading = call(f"{server.url}/v1/completions", {"prompt": first, "max_tokens": 1})
        call(f"{server.url}/slots/0?action=save", {"filename": "chat"})
    print(f"llama-server read the first turn in {reading:.0f} s. {leave_on_disk(slots) >> 20} MiB stored.")
    with started(launch, logs) as server:
        warm_up(server.url)
        _, seconds = call(f"{server.url}/slots/0?action=restore", {"filename": "chat"})
        reply = stream(f"{server.url}/v1/completions", {"prompt": second})
    print(f"llama-server: {seconds:.2f} s to restore, and then {reply.seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--tokens", type=int, default=16_000, help="of the first turn")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        first, second = measure_ours(args.model, *turns(args.tokens), Path(folder))
        if args.llama_server:
            measure_llama(args.llama_server, args.model, first, second, Path(folder))


if __name__ == "__main__":
    main()
