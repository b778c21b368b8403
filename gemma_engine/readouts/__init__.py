"""Kinds of `Reply` that read more from a step than the next token. The scheduler knows none of them."""
