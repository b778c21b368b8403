"""A PDF's pages, by PDFium: first the text of each, and then the pictures that are wanted."""

import codecs
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO, Literal

import pypdfium2 as pdfium
from PIL import Image

from serve_app.media.decoders import Frame, Refusal, run_confined
from serve_app.media.decoders.pages import LONGEST_SIDE, as_jpeg

STAMP_CHARACTERS = 200  # a page that is mostly pictures, with less text than this, is a scan with a stamp
GARBLED_SHARE = 0.25  # of a page's characters, that have no meaning in Unicode
GLANCE_SIDE = 256

codecs.lookup("utf-16-le")


def decode(
    file: BinaryIO, draws: Literal["none", "scans", "all"], most_pages: int, most_pictures: int
) -> Iterator[Frame]:
    try:
        document = pdfium.PdfDocument(file)
        document.init_forms()
        if len(document) > most_pages:
            raise Refusal(f"has {len(document):,} pages, and the limit is {most_pages:,}", "file_too_large")
        drawn = []
        for index in range(len(document)):
            with closing(_flattened(document, index)) as page:
                text = _text_of(page)
                is_scan = _is_scan(page, text)
            yield Frame({"page": index, "is_scan": is_scan}, text.encode(errors="ignore"))
            if draws == "all" or (draws == "scans" and is_scan):
                drawn.append(index)
        if len(drawn) > most_pictures:
            message = f"has {len(drawn)} pages to be shown as pictures, and the limit is {most_pictures}"
            raise Refusal(message, "file_too_large")
        for index in drawn:
            with closing(document[index]) as page:
                yield Frame({"page": index, "is_picture": True}, as_jpeg(_drawn(page, LONGEST_SIDE)))
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise Refusal("is locked with a password: save a copy without one") from None
        raise Refusal("is damaged, or is not a PDF") from None


def _flattened(document: pdfium.PdfDocument, index: int) -> pdfium.PdfPage:
    """What has been filled into a form, or written on a page, is not among its text until then."""
    with closing(document[index]) as page:
        pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
    return document[index]


def _text_of(page: pdfium.PdfPage) -> str:
    """Nothing, if its fonts do not say which characters they draw."""
    text = page.get_textpage().get_text_range().replace("\r\n", "\n")
    text = text.replace("\ufffe", "-\n").strip()  # its mark for a hyphen that ends a line
    visible = "".join(text.split())
    garbled = sum(unicodedata.category(each) in ("Cc", "Co", "Cn") or each == "\ufffd" for each in visible)
    return "" if garbled > GARBLED_SHARE * len(visible) else text


def _is_scan(page: pdfium.PdfPage, text: str) -> bool:
    """Whether it shows something that its text does not give."""
    if not text:
        return _drawn(page, GLANCE_SIDE).convert("L").getextrema() != (255, 255)
    if len(text) >= STAMP_CHARACTERS:
        return False
    bounds = (image.get_bounds() for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return covered > page.get_width() * page.get_height() / 2


def _drawn(page: pdfium.PdfPage, longest_side: int) -> Image.Image:
    return page.render(scale=longest_side / max(page.get_size())).to_pil().convert("RGB")


if __name__ == "__main__":
    run_confined(decode)
