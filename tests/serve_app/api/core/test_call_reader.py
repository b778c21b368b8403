import json

from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.api.core.tools.call_reader import CallReader
from tests.fake_engine import TOKENIZER


@settings(derandomize=True)
@given(st.text("<a ", max_size=6), st.text('{}"\\<a', max_size=8), st.integers(1, 20))
def test_calls_read_the_same_however_the_reply_is_cut(opening, value, size):
    arguments = json.dumps({"x": {"y": value}})
    text = opening + "\n".join([f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'] * 2)
    reader, parts = CallReader(TOKENIZER, str, calls_only_at_start=False), ["", "", ""]
    for start in range(0, len(text), size):
        for piece in reader.read(text[start : start + size], is_last=start + size >= len(text)):
            parts[getattr(piece, "number", -1) + 1] += getattr(piece, "text", "")
    assert parts == [opening, arguments, arguments]
    assert not reader.is_inside_call
