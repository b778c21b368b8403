"""The real Serve application around fake engines, for `LocalCluster`. A model's name says how it behaves."""

import os
import threading

from ray import serve

from deployments.ray_adapter.application import assemble
from deployments.settings import Settings
from gemma_engine.errors import DownloadError, ModelError
from serve_app.api import create_app
from tests.fake_engine import TOKENIZER, FakeEngine

FAILED_DOWNLOADS = []


def load_fake(model):
    if model.model == "broken":
        raise ModelError("the weights are damaged: download them again")
    if model.model == "pair" and not FAILED_DOWNLOADS:
        FAILED_DOWNLOADS.append(model)
        raise DownloadError("The hub is down.")
    engine = FakeEngine(step_s=0.02, context=model.max_context or 4096)
    engine.tokens_per_step = 200 if model.model == "gusher" else 1
    step = engine.step

    def step_or_hang():
        """The prompt "hang" hangs the engine after its third token, on the first attempt only."""
        for request, reply in engine.running.values():
            if TOKENIZER.decode(request.prompt[1:]) == "hang" and len(reply) == 3 and not request.generated:
                threading.Event().wait()
        return step()

    engine.step = step_or_hang
    return engine


def build(args: Settings):
    if port := os.environ.get("PROXY_PORT"):  # as well as the router's own
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    return assemble(args, create_app, load_fake)
