"""What switching the workspace off does to three kinds of task, beside a random control.

python -m loadtest.bench.workspace MODEL [--lens FILE]
"""

import argparse
import zlib
from collections.abc import Mapping
from typing import get_args
from unittest.mock import patch

import numpy as np

from gemma_engine import Engine
from gemma_engine.execution.hooks import Edit
from gemma_engine.lens.editor import Editor
from gemma_engine.types import Request, Sampling, WorkspaceOff
from loadtest.bench.lens import COUNTRIES, RIDDLES, WORDS
from serve_app.api.core.lens import workspace_off_for
from serve_app.api.core.lens_fields import WorkspaceLevel

TASKS = {  # prompts, each with the word that should follow
    "two hops": [(riddle.format(language), city) for language, _, city in COUNTRIES for riddle in RIDDLES],
    "one hop": [(f"The capital of {country} is the city of", city) for _, country, city in COUNTRIES],
    "copying": [
        (f"{a} {b} {c}. Again: {a} {b}", c)
        for a, b, c in zip(WORDS, WORDS[1:] + WORDS, WORDS[3:] + WORDS, strict=False)
    ],
}
_REMOVALS = Editor.removals


def at_random(editor: Editor, tokens: Mapping[int, list[int]], layer: int, jacobian: bool) -> list[Edit]:
    """Each moves the state as far as the true removal would, but along random directions outside the span."""
    edits = _REMOVALS(editor, tokens, layer, jacobian)
    moved = []
    for position in tokens:
        if own := [edit for edit in edits if edit.position == position]:
            span = np.array([edit.w for edit in own])
            noise = np.random.default_rng(zlib.crc32(span.tobytes())).standard_normal(span.shape)
            others = np.linalg.qr(np.vstack([span, noise]).T)[0].T[len(own) :]
            moved += [edit._replace(w=w) for edit, w in zip(own, others, strict=True)]
    return moved


def right_answers(engine: Engine, task: str, off: WorkspaceOff | None, scope: bytes = b"") -> int:
    """By the first token."""
    tokenizer = engine.card.tokenizer
    for number, (text, _) in enumerate(TASKS[task]):
        prompt = tokenizer.encode_prompt(text).tokens
        engine.add(
            Request(str(number), prompt, 1, Sampling(temperature=0), workspace_off=off, cache_scope=scope)
        )
    replies = engine.run_until_idle()
    return sum(
        replies[str(n)].tokens == tokenizer.encode(f" {word}")[:1] for n, (_, word) in enumerate(TASKS[task])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--lens", metavar="FILE")
    args = parser.parse_args()
    engine = Engine.load(args.model, precision="q8", lens=args.lens, max_context=256)
    levels = get_args(WorkspaceLevel)
    print("| Task | Prompts | Plain |", *(f"{level} (control) |" for level in levels))
    for task, prompts in TASKS.items():
        cells = []
        for level in levels:
            off = workspace_off_for(engine.card, level, None)
            ablated = right_answers(engine, task, off)
            with patch.object(Editor, "removals", at_random):
                control = right_answers(engine, task, off, b"control")  # or it would find the other's pages
            cells.append(f"{ablated} ({control}) |")
        print(f"| {task} | {len(prompts)} | {right_answers(engine, task, None)} |", *cells, flush=True)


if __name__ == "__main__":
    main()
