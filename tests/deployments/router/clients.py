"""Clients of a dispatcher, for tests."""

import asyncio

from deployments.router.jobs import Client
from gemma_engine.types import Request
from tests.fake_engine import FakeEngine


def request(name, max_tokens=4, prompt=(2, 10, 11)):
    return Request(name, prompt, max_tokens)


def client_of(key_name):
    client = Client()
    client.key_name = key_name
    return client


def held_engine(**card_fields):
    engine = FakeEngine(**card_fields)
    engine.steps_left = 0
    return engine


def names(replica):
    return [[request.id for request in batch] for batch in replica.batches]


async def tokens_of(ticket):
    tokens = []
    async with asyncio.timeout(20):
        while True:
            for _, event in await ticket.receive():
                tokens += event.tokens
                if event.finish_reason:
                    return tokens


async def run(dispatcher, request, **terms):
    with dispatcher.submit([request], **terms) as ticket:
        return await tokens_of(ticket)


def slowed(call, seconds):
    async def slow_call(*arguments):
        await asyncio.sleep(seconds)
        await call(*arguments)

    return slow_call
