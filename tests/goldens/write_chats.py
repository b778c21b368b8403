"""Write digests of the prompts that transformers makes: of their text and, for Gemma 4, of their tokens.

GEMMA_SERVE_TEST_VOCABULARIES=FOLDER python -m tests.goldens.write_chats
"""

import copy
import json
import os
import tempfile
from pathlib import Path

import gguf
from transformers import GemmaTokenizer

from tests.conversations import CHATS, TEMPLATES, VARIABLES, as_meant, digest
from tests.downloads import download_templates
from tests.goldens import FOLDER


def real_tokenizer():
    fields = gguf.GGUFReader(
        Path(os.environ["GEMMA_SERVE_TEST_VOCABULARIES"], "ggml-vocab-gemma-4.gguf")
    ).fields
    pieces, kinds, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    return GemmaTokenizer(
        vocab={piece: token for token, piece in enumerate(pieces)},
        merges=[tuple(merge.split(" ")) for merge in merges],
        extra_special_tokens=[piece for piece, kind in zip(pieces, kinds, strict=True) if kind in (3, 4)],
    )


def prompt(tokenizer, template, messages, tools, variables):
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if isinstance(call["function"]["arguments"], str):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"chat_template": template, "add_generation_prompt": True, "return_dict": False, **variables}
    return [
        digest(tokenizer.apply_chat_template(messages, tools or None, tokenize=each, **options))
        for each in (False, True)
    ]


def given(template, chat):
    return as_meant(*CHATS[chat]) if template.startswith("gemma4") else CHATS[chat]


def main():
    tokenizer = real_tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        templates = download_templates(Path(folder))
    golden = {
        name: {
            chat: [prompt(tokenizer, templates[name], *given(name, chat), each) for each in VARIABLES]
            for chat in CHATS
        }
        for name in TEMPLATES
    }
    (FOLDER / "chats.json").write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
