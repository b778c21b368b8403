"""Real replicas of a real model: one is killed, and then the service is told to stop."""

import asyncio

import pytest

from loadtest.drills.service import serve_replicas, service
from loadtest.drills.traffic import TOPICS

pytestmark = pytest.mark.slow


async def test_streams_survive_a_sigkill_of_their_replica_and_a_sigterm_of_the_service():
    flags = "--precision q8 --replicas 2 --threads 1 --max-batch 2 --max-context 512"
    async with service("HuggingFaceTB/SmolLM2-135M-Instruct", flags, max_tokens=64) as (server, traffic):
        await traffic.wait_for("gemma:replicas", 2)
        await traffic.learn()
        assert len(set(traffic.expected)) == len(TOPICS)

        learnt = await traffic.metric("vllm:generation_tokens_total")
        streams = asyncio.gather(*map(traffic.read, range(len(TOPICS))))
        while await traffic.metric("vllm:generation_tokens_total") < learnt + 24:
            await asyncio.sleep(0.05)
        serve_replicas(server, "model-")[0].kill()
        await traffic.wait_for("gemma:resumes_total", 2, seconds=60)

        assert await traffic.metric("vllm:num_requests_waiting") > 0
        server.terminate()
        assert await streams == traffic.expected
        assert await asyncio.to_thread(server.wait, 60) == 0
