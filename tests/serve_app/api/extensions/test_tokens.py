from tests.fake_engine import TOKENIZER

HI = {"role": "user", "content": "Hi"}


async def test_the_routes_of_lm_evals_remote_tokenizer(api):
    assert await api.get("/tokenizer_info") == (
        200,
        {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
    )
    assert (await api.ok("/tokenize", {"prompt": "<bos>", "add_special_tokens": False}))["tokens"] == [2]
    assert (await api.ok("/tokenize", {"prompt": "\xe9"}))["tokens"] == [2, 238 + 0xC3, 238 + 0xA9]
    assert await api.ok("/detokenize", {"tokens": [2, 238 + 0xC3, 238 + 0xA9]}) == {"prompt": "<bos>\xe9"}
    assert (await api.post("/detokenize", {"tokens": [512]}))[0] == 400


async def test_a_final_assistant_message_is_continued_as_rendered(api, engine):
    messages = [HI, {"role": "assistant", "content": "Well, <end_of_turn>"}]
    body = {
        "messages": messages,
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 1,
    }
    rendered = await api.ok("/v1/chat/render", body)
    await api.ok("/v1/chat/completions", body)
    assert rendered["tokens"] == list(engine.requests[0].prompt)
    assert rendered["prompt"].endswith("Hi<end_of_turn>\n<start_of_turn>model\nWell, <end_of_turn>")
    assert rendered["tokens"].count(TOKENIZER.token_id("<end_of_turn>")) == 1
    assert (await api.post("/v1/chat/completions", body | {"messages": [HI]}))[0] == 400
