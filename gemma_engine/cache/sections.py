"""A page is too fine a grain for a file, or for a router to follow. Those count in sections of 256 tokens."""

from gemma_engine.kernels.layout import PAGE_TOKENS

SECTION_PAGES = 16


def sections_in(tokens: int) -> int:
    """Whole ones."""
    return tokens // (SECTION_PAGES * PAGE_TOKENS)


def tokens_in(sections: int) -> int:
    return sections * SECTION_PAGES * PAGE_TOKENS


def pages_of(section: int) -> range:
    return range(section * SECTION_PAGES, (section + 1) * SECTION_PAGES)
