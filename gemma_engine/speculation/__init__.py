"""Guesses at a sequence's next tokens, checked in spare rows of a step.

While a step waits for memory, a few more rows are nearly free. A draft is kept only if it is the very token
that sampling gives, so the text is the same with or without drafts.
"""

from gemma_engine.speculation.drafter import Drafter, DraftRequest
from gemma_engine.speculation.prompt_lookup import PromptLookup

SPARE_ROWS = 8  # past this many rows, a step is bound by arithmetic

__all__ = ["SPARE_ROWS", "DraftRequest", "Drafter", "PromptLookup"]
