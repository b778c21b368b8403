"""A PDF, a Word document or a TIFF, as the texts and pictures that a model reads."""

from collections.abc import Callable
from typing import Literal, get_args

from gemma_engine.images import Picture
from gemma_engine.images.limits import MAX_IMAGES
from gemma_engine.types import Detail
from serve_app.media.sandbox import MediaError, decode

MAX_PAGES = 1000

# "auto" shows a page's picture only where its text is lacking, and "none" never. The others show all pages.
PageDetail = Literal[Detail, "none"]
PAGE_DETAILS: tuple[PageDetail, ...] = get_args(PageDetail)
SCAN_DETAIL: Detail = "high"  # at less, small print is lost


class ScanError(MediaError):
    def __init__(self, page: int) -> None:
        super().__init__(f"has a scan or a picture, and no text, on page {page}", "scan_unsupported")


def read_pdf(
    data: bytes, detail: PageDetail, can_see: bool, hold: Callable[[int], None] = lambda _: None
) -> list[str | Picture]:
    """`hold` is told the bytes of each text and picture, and may raise to stop the work."""
    draws = {"none": "none", "auto": "scans"}.get(detail, "all") if can_see else "none"
    shown_at = SCAN_DETAIL if detail == "auto" or detail == "none" else detail
    pages: list[list[str | Picture]] = []
    for fields, content in decode("pdf", data, draws=draws, most_pages=MAX_PAGES, most_pictures=MAX_IMAGES):
        hold(len(content))
        if fields.get("is_picture"):
            pages[fields["page"]].insert(0, Picture(content, shown_at))
        elif fields["is_scan"] and not can_see and detail != "none":
            raise ScanError(len(pages) + 1)
        else:
            pages.append([content.decode()] if content else [])
    if not any(pages):
        raise MediaError("has no text" if detail == "none" else "has only blank pages")
    if len(pages) == 1:
        return pages[0]
    return [part for number, parts in enumerate(pages, 1) if parts for part in (f"Page {number}:", *parts)]


def read_word(data: bytes) -> str:
    (frame,) = decode("word", data)
    return frame.data.decode()


def read_tiff(data: bytes) -> list[bytes]:
    """Each page as a JPEG."""
    return [frame.data for frame in decode("tiff", data, most_pictures=MAX_IMAGES)]
