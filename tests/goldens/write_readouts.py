"""Writes readouts.json from float32 transformers and Gemma 3 270M: python -m tests.goldens.write_readouts"""

import json
import os
from pathlib import Path

import torch
from sentencepiece import SentencePieceProcessor

from tests.goldens import FOLDER
from tests.goldens.write_goldens import load

STATE = "The parcel came three weeks late, and the lamp inside was broken."
QUESTIONS = [
    ("Is the customer pleased?", ["Yes", "No"]),
    ("Which team should answer?", ["billing: money", "shipping", "sales"]),
    ("How urgent is it?", ["low", "middling", "high", "extreme"]),
]
PROMPT, NEGATIVE = "A gloomy poem about the rain in November, by a lighthouse keeper:\n", "A poem:\n"


@torch.no_grad()
def main():
    folder = Path(os.environ["GEMMA_SERVE_TEST_MODELS"]) / "gemma-3-270m-hf"
    model, pieces = load(folder), SentencePieceProcessor(str(folder / "tokenizer.model"))

    def ids(text):
        return torch.tensor([pieces.encode(text, add_bos=True)])

    decisions = []
    for question, options in QUESTIONS:
        lines = "".join(f"{code}. {option}\n" for code, option in zip("ABCD", options, strict=False))
        text = f"{STATE}\n\nQuestion: {question}\n{lines}Answer with the letter of one option."
        logits = model(ids(f"<start_of_turn>user\n{text}<end_of_turn>\n<start_of_turn>model\n")).logits[0, -1]
        codes = [pieces.piece_to_id(code) for code in "ABCD"[: len(options)]]
        decisions.append(
            {
                "probabilities": logits[codes].softmax(0).tolist(),
                "mass": logits.softmax(0)[codes].sum().item(),
            }
        )

    guided = {}
    for scale in (1, 1.5, 3):
        settings = {"guidance_scale": scale, "negative_prompt_ids": ids(NEGATIVE)} if scale != 1 else {}
        tokens = model.generate(ids(PROMPT), max_new_tokens=24, do_sample=False, **settings)[
            0, ids(PROMPT).shape[1] :
        ]
        guided[str(scale)] = pieces.decode(tokens.tolist())
    golden = {
        "state": STATE,
        "decisions": decisions,
        "prompt": PROMPT,
        "negative": NEGATIVE,
        "guided": guided,
    }
    (FOLDER / "readouts.json").write_text(json.dumps(golden, indent=1) + "\n")


if __name__ == "__main__":
    main()
