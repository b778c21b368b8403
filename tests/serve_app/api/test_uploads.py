"""How much one key's bodies may take of each pass of the event loop."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from serve_app.api.uploads import READS_PER_PASS, Uploads

PIECES = 10


async def reading(scope, receive, send):
    while (await receive())["more_body"]:
        pass
    await send({"type": "http.response.body", "body": b"taken"})


async def refusing(scope, receive, send):
    await send({"type": "http.response.body", "body": b"refused"})


@pytest.mark.parametrize(("app", "reply"), [(reading, b"taken"), (refusing, b"refused")])
async def test_a_key_gets_a_few_reads_in_a_pass_and_another_does_not_wait_for_it(app, reply):
    uploads = Uploads(app)
    passes = 0
    reads = Counter()

    async def post(key_name):
        pieces = [{"type": "http.request", "body": b"a", "more_body": left > 0} for left in range(PIECES)]
        sent = []

        async def receive():
            reads[key_name, passes] += len(pieces) < PIECES  # the first is free
            return pieces.pop()

        async def send(message):
            assert message.get("more_body") or not pieces  # or the server would read the rest unpaced
            sent.append(message)

        scope = {"method": "POST", "path": "/", "state": {"record": SimpleNamespace(key_name=key_name)}}
        await uploads(scope, receive, send)
        assert (sent[0]["body"], sent[-1].get("more_body")) == (reply, None)
        return passes

    posts = asyncio.gather(*map(post, ["busy"] * 100 + ["calm"]))
    while not posts.done():
        await asyncio.sleep(0)
        passes += 1
    assert reads.total() == 101 * (PIECES - 1)
    assert max(reads.values()) == READS_PER_PASS
    assert posts.result()[-1] <= 4
