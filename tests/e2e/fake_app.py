"""The real Serve application around fake engines, for `LocalCluster`. A model's name says how it behaves."""

from deployments.settings import Settings
from gemma_engine.errors import ModelError
from serve_app.app import assemble
from tests.fake_engine import FakeEngine


def load_fake(model):
    if model.model == "broken":
        raise ModelError("the weights are damaged: download them again")
    return FakeEngine(step_s=0.02, context=model.max_context or 4096)


def build(args: Settings):
    return assemble(args, load_fake)
