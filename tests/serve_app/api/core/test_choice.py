"""A conversation in and events out, with no protocol on either side."""

from dataclasses import replace

from gemma_engine.types import Logprob, TokenEvent
from serve_app.api.core.choice import chat_choices
from serve_app.api.core.conversation.turns import Conversation, Turn
from serve_app.api.core.events import CallArguments, End, ScoredToken, Text
from serve_app.api.core.options import Options
from serve_app.api.core.tools.toolset import Tool, Toolset
from tests.fake_engine import CARD, END_OF_TURN, TOKENIZER
from tests.serve_app.api.client import admission

ASKED = Conversation([Turn("user", "Time?")], Toolset([Tool("time", "Tells it", {}, False, {})]))


async def events_for(conversation, reply, **options):
    [choice] = await chat_choices(admission(), CARD, conversation, Options(cache_scope=b"", **options))
    tokens = [*TOKENIZER.encode(reply), END_OF_TURN]
    logprobs = [Logprob(-1.0)] * len(tokens) if "logprobs" in options else []
    return list(choice.read(TokenEvent("", tokens, logprobs, finish_reason="stop")))


async def test_text_and_then_a_call():
    text, start, *rest = await events_for(
        ASKED, 'So.<tool_call>{"name": "time", "arguments": {}}</tool_call>'
    )
    assert (text, start.number, start.name) == (Text("So."), 0, "time")
    assert rest == [CallArguments(0, "{}"), End("tool_calls")]


async def test_a_stop_string_cuts_the_scores_with_the_text():
    events = await events_for(replace(ASKED, toolset=None), "abcd", stop=["c"], logprobs=0)
    scored = [ScoredToken(token, Logprob(-1.0), is_stop=False) for token in TOKENIZER.encode("abc")]
    assert events == [*scored, Text("ab"), End("stop", stop_string="c")]
