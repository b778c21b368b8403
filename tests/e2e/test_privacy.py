"""No prompt, reply or key reaches a log, Ray's files or a child's command line, even when things go wrong."""

import os
import re
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest

from loadtest.drills.service import serve_replicas
from tests.e2e.server import Server

pytestmark = pytest.mark.slow

MARKER, KEY = "zebra-" + "marker", "key-of-" + "the-test"  # in two parts, since tracebacks quote source


def test_a_marker_is_written_nowhere(tiny_model):
    with Server("--model", tiny_model("qwen3"), "--api-key", KEY, "--name", "m") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.completions.create(model="m", prompt=MARKER)
        client = server.client.with_options(api_key=KEY)
        echoed = {"structured_outputs": {"choice": [MARKER]}}
        assert (
            client.completions.create(model="m", prompt=MARKER, extra_body=echoed).choices[0].text == MARKER
        )

        for fields in [
            {"prompt": MARKER * 20000},
            {"prompt": [MARKER, 1]},
            {"prompt": MARKER, "model": MARKER},
            {"prompt": MARKER, "extra_body": {"structured_outputs": {"regex": f"({MARKER}"}}},
        ]:
            with suppress(openai.BadRequestError, openai.NotFoundError):
                client.completions.create(**{"model": "m"} | fields)
                pytest.fail(f"{fields.keys()} was served")

        endless = {"structured_outputs": {"regex": f"({MARKER}){{999}}"}}
        stream = client.completions.create(
            model="m", prompt=MARKER, max_tokens=900, stream=True, extra_body=endless
        )
        next(stream)
        serve_replicas(server.process, "model-")[0].kill()
        assert MARKER in "".join(chunk.choices[0].text for chunk in stream)

        folders = [re.search(r"logs: (.*)\)", server.output)[1], os.environ["GEMMA_SERVE_CACHE"]]
        files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
        written = server.output.encode() + b"".join(path.read_bytes() for path in files)
        for child in server.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                written += " ".join(child.cmdline()).encode()
    assert b"--gcs-address" in written  # so these are the right command lines
    assert b"resuming after" in written  # so these are the right files
    assert MARKER.encode() not in written
    assert KEY.encode() not in written
