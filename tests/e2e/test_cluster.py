"""Several models and replicas on a real Ray Serve, with fake engines."""

import json
import shutil
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
import psutil
import pytest

from deployments.local_cluster import ClusterError, LocalCluster
from deployments.settings import Settings
from tests.e2e.server import ROOT, client_for, free_port, serve_replicas, wait_until


@contextmanager
def cluster_of(*models):
    settings = Settings(models=models, listen={"port": free_port()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        with LocalCluster("tests.e2e.fake_app:build", settings) as cluster:
            yield cluster, f"http://127.0.0.1:{settings.listen.port}"


def ready_replicas(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health") as response:
            return json.load(response)["replicas"]
    except urllib.error.HTTPError:
        return None


@pytest.fixture(scope="module")
def url():
    pair = {"model": "pair", "replicas": 2, "max_batch": 1}
    with cluster_of(pair, {"model": "single", "max_context": 32768}) as (cluster, url):
        assert "ready" in cluster.stages()
        wait_until(lambda: ready_replicas(url) == {"pair": 2, "single": 1})
        yield url


def start_stream(url, model, prompt, max_tokens=4000):
    stream = client_for(url).completions.create(
        model=model, prompt=prompt, max_tokens=max_tokens, stream=True
    )
    assert next(stream).choices[0].text == prompt[0]
    return stream


def test_two_replicas_with_one_place_each_run_two_streams(url):
    with start_stream(url, "pair", "a") as first, start_stream(url, "pair", "b") as second:
        assert set(next(first).choices[0].text) == {"a"}
        assert set(next(second).choices[0].text) == {"b"}


def test_logprobs_larger_than_a_grpc_message_arrive_whole(url):
    body = {"model": "single", "prompt": "a" * 30000, "echo": True, "logprobs": 20, "max_tokens": 0}
    reply = json.loads(client_for(url).completions.with_raw_response.create(**body).content)
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == [-p / 8 for p in range(2, 30001)]


def test_a_killed_replica_ends_its_stream_with_an_error_and_is_replaced(url):
    client = client_for(url)
    [replica] = serve_replicas(psutil.Process(), "model-single")
    with start_stream(url, "single", "a") as stream:
        replica.kill()
        with pytest.raises(openai.APIError, match="was lost"):
            list(stream)
    assert ready_replicas(url) is None
    assert client.completions.create(model="pair", prompt="ab", max_tokens=3).choices[0].text == "aba"
    # This one waits in the router until Serve has started the replacement.
    assert client.completions.create(model="single", prompt="cd", max_tokens=3).choices[0].text == "cdc"
    assert ready_replicas(url) == {"pair": 2, "single": 1}


def test_a_replica_that_cannot_start_gives_its_own_message():
    with cluster_of({"model": "broken"}) as (cluster, _), pytest.raises(ClusterError) as failure:
        assert "ready" not in cluster.stages()
    message = f"the weights are damaged: download them again\nRay's logs are in {cluster.folder}"
    assert str(failure.value) == message
    shutil.rmtree(cluster.folder)
