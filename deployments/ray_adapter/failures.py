"""The cause of a failed start, out of the tracebacks that Ray has nested around it."""

import re


def explain(message: str) -> str:
    """Of a deployment's status."""
    return root_cause(message).removeprefix("gemma_engine.errors.ModelError: ") or (
        "a replica died while starting. If memory ran out, lower --max-context or --precision"
    )


def root_cause(text: str) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    starts = [match.start() for match in re.finditer(r"^[\w.]*(?:Error|Exception): ", text, re.MULTILINE)]
    return text[starts[-1] :].strip() if starts else ""
