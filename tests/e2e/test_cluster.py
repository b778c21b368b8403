"""Several models and replicas on a real Ray Serve, with fake engines."""

import json
import os
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, nullcontext

import psutil
import pytest

from deployments.ray_adapter.local_cluster import ClusterError, LocalCluster
from deployments.router.listener import free_port
from deployments.settings import Settings
from loadtest.drills.service import serve_replicas
from tests.e2e.server import ROOT, client_for, is_alive, wait_until

pytestmark = pytest.mark.slow

ALL_READY = {"pair": 2, "single": 1, "hanger": 1, "gusher": 1}
PROXY_PORT = free_port()
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def cluster_of(*models, routers=1, **environment):
    """Several routers can be reached only through Serve's proxy."""
    port = free_port()
    settings = Settings(models=models, routers=routers, listen={"port": port} if routers == 1 else None)
    environment |= {} if settings.listen else {"PROXY_PORT": port}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"PYTHONPATH": ROOT, **environment}.items():
            patch.setenv(name, str(value))
        with LocalCluster("tests.e2e.fake_app:build") as cluster:
            patch.undo()
            yield cluster, cluster.stages(settings), f"http://127.0.0.1:{port}"


def ready_replicas(url):
    try:
        with DIRECT.open(f"{url}/health") as response:
            return json.load(response)["replicas"]
    except urllib.error.HTTPError:
        return None


@pytest.fixture(scope="module")
def url():
    """The first download of each replica of the pair fails."""
    pair = {"model": "pair", "replicas": 2, "max_batch": 1}
    others = {"model": "single", "max_context": 32768}, {"model": "gusher", "max_context": 1 << 21}
    inherited = {"PROXY_PORT": PROXY_PORT, "RAY_AUTH_MODE": "disabled"}
    with cluster_of(pair, *others, {"model": "hanger"}, **inherited) as (_, stages, url):
        assert "ready" in stages
        wait_until(lambda: ready_replicas(url) == ALL_READY)
        yield url


@pytest.fixture(params=["direct", "proxy"])
def either_url(request, url):
    return url if request.param == "direct" else f"http://127.0.0.1:{PROXY_PORT}"


def post(url, body):
    headers = {"Content-Type": "application/json"}
    return DIRECT.open(
        urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers), timeout=120
    )


def start_stream(url, model, prompt, max_tokens=4000):
    stream = client_for(url).completions.create(
        model=model, prompt=prompt, max_tokens=max_tokens, stream=True
    )
    assert next(stream).choices[0].text == prompt[0]
    return stream


@pytest.mark.parametrize(
    "header", [{"Host": "a.test"}, {"Origin": "http://a.test"}, {"X-Forwarded-For": "::1"}]
)
def test_with_no_key_strangers_are_refused_behind_serves_proxy_too(either_url, header):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        DIRECT.open(urllib.request.Request(f"{either_url}/v1/models", headers=header))
    assert DIRECT.open(urllib.request.Request(f"{either_url}/health", headers=header)).status == 200


def test_two_replicas_with_one_place_each_run_two_streams(url):
    with start_stream(url, "pair", "a") as first, start_stream(url, "pair", "b") as second:
        assert set(next(first).choices[0].text) == {"a"}
        assert set(next(second).choices[0].text) == {"b"}


def test_logprobs_larger_than_a_grpc_message_arrive_whole(either_url):
    body = {"model": "single", "prompt": "a" * 30000, "echo": True, "logprobs": 20, "max_tokens": 0}
    with post(either_url, body) as response:
        assert int(response.headers["Content-Length"]) > 4 << 20
        [choice] = json.load(response)["choices"]
    assert choice["logprobs"]["token_logprobs"][1:] == [-p / 8 for p in range(2, 30001)]


@pytest.mark.parametrize("replica_is_busy", [False, True])
def test_a_request_larger_than_a_grpc_message_is_served(either_url, replica_is_busy):
    body = {"model": "gusher", "prompt": [2, *[300] * 1_500_000], "max_tokens": 2}  # 3 bytes each, pickled
    busy = {"model": "gusher", "prompt": "a", "max_tokens": 2_000_000, "stream": True}
    with post(either_url, busy) if replica_is_busy else nullcontext(), post(either_url, body) as response:
        assert json.load(response)["usage"]["total_tokens"] == 1_500_003


def test_a_reader_that_stalls_loses_its_request(either_url):
    def stalled():
        with DIRECT.open(f"{either_url}/metrics") as response:
            return [line for line in response if b"reader_stalled" in line]

    before = stalled()
    body = {"model": "gusher", "prompt": "a", "max_tokens": 30_000, "n": 64, "logprobs": 0, "stream": True}
    with post(either_url, body) as response:
        wait_until(lambda: stalled() != before)
        assert b'"reader_stalled"' in response.read()[-200:]


def test_every_socket_is_on_loopback_the_token_is_on_and_nothing_is_niced(url):
    family = psutil.Process().children(recursive=True)
    sockets = [each for process in family if is_alive(process) for each in process.net_connections()]
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    assert addresses - {"::1"} == {"127.0.0.1"}
    replicas = serve_replicas(psutil.Process(), "")
    assert {process.nice() for process in replicas} == {os.nice(0)}
    assert {p.environ()["RAY_AUTH_MODE"] for p in family if p.name() in ("gcs_server", "raylet")} == {"token"}


def test_every_scrape_reaches_both_replicas(url):
    for _ in range(50):
        with DIRECT.open(f"{url}/metrics", timeout=30) as response:
            assert b'gemma:replicas{model_name="pair"} 2.0' in response.read()


def rest_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def test_a_stream_outlives_its_only_replica(url):
    [replica] = serve_replicas(psutil.Process(), "model-single")
    with start_stream(url, "single", "abc", 90) as stream:
        replica.kill()
        wait_until(lambda: ready_replicas(url) is None)
        assert (
            client_for(url).completions.create(model="pair", prompt="ab", max_tokens=3).choices[0].text
            == "aba"
        )
        assert "a" + rest_of(stream) == "abc" * 30
    assert ready_replicas(url) == ALL_READY


def test_a_hung_and_a_frozen_replica_are_replaced_and_their_streams_go_on(url):
    [frozen], [hung] = (serve_replicas(psutil.Process(), f"model-{name}") for name in ("single", "hanger"))
    with start_stream(url, "single", "abc", 90) as first, start_stream(url, "hanger", "hang", 8) as second:
        frozen.suspend()
        assert ("a" + rest_of(first), "h" + rest_of(second)) == ("abc" * 30, "hanghang")
    wait_until(lambda: not is_alive(hung) and not is_alive(frozen), 30)


def test_a_frozen_router_hides_only_its_own_requests():
    def count_requests():
        with DIRECT.open(f"{url}/admin/status", timeout=60) as response:
            return len(json.load(response)["requests"])

    def count_without(router):
        with ThreadPoolExecutor(16) as threads:  # since the proxy gives some to the frozen one
            router.suspend()
            try:
                return next(as_completed([threads.submit(count_requests) for _ in range(16)])).result()
            finally:
                router.resume()

    of_other_tests = set(serve_replicas(psutil.Process(), "Router"))
    with cluster_of({"model": "single"}, routers=3) as (_, stages, url), ExitStack() as streams:
        assert "ready" in stages
        wait_until(lambda: ready_replicas(url))
        for _ in range(12):
            streams.enter_context(start_stream(url, "single", "a"))
        routers = set(serve_replicas(psutil.Process(), "Router")) - of_other_tests
        assert len(routers) == 3
        wait_until(lambda: count_requests() == 12)
        assert sum(map(count_without, routers)) == 2 * 12  # each request is hidden once


def test_a_replica_that_cannot_start_gives_its_own_message():
    with cluster_of({"model": "broken"}) as (cluster, stages, _), pytest.raises(ClusterError) as failure:
        assert "ready" not in stages
    message = f"the weights are damaged: download them again\nRay's logs are in {cluster.folder}"
    assert str(failure.value) == message
    shutil.rmtree(cluster.folder)
