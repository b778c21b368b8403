"""From PDFs, TIFFs and Word files to texts and pictures."""

import io

import numpy as np
import pytest
from PIL import Image

from serve_app.media.documents import ScanError, read_pdf, read_tiff, read_word
from serve_app.media.kinds import kind_of
from serve_app.media.sandbox import MediaError
from tests.documents import LOCK, pdf, word
from tests.pictures import disc, saved

SCAN = disc("red")
MIXED = pdf("Müller GmbH\nTotal: 12 €", "", SCAN, [SCAN, "Received"], [SCAN, "Recognised text\n" * 20])


def outline(file, detail="auto", can_see=True):
    return [
        each[:30] if isinstance(each, str) else (each.detail,) for each in read_pdf(file, detail, can_see)
    ]


def opened(file):
    return Image.open(io.BytesIO(file))


def test_a_page_gives_its_text_and_its_picture_only_where_that_is_lacking():
    assert outline(MIXED) == [
        *("Page 1:", "Müller GmbH\nTotal: 12 €"),
        *("Page 3:", ("high",)),
        *("Page 4:", ("high",), "Received"),
        *("Page 5:", "Recognised text\nRecognised tex"),
    ]
    (picture,) = read_pdf(pdf(SCAN), "auto", True)
    assert opened(picture.data).size == (1448, 2048)
    assert opened(picture.data).getpixel((724, 1024)) == pytest.approx((255, 0, 0), abs=3)


def test_a_request_may_ask_for_every_picture_or_for_none():
    assert outline(MIXED, "low").count(("low",)) == 5
    picture, _ = read_pdf(pdf("In a font that is not embedded"), "low", True)
    assert opened(picture.data).convert("L").getextrema()[0] < 50
    assert outline(pdf("Typed"), "high", can_see=False) == ["Typed"]
    assert outline(pdf(SCAN, "Typed"), "none", can_see=False) == ["Page 2:", "Typed"]
    with pytest.raises(ScanError, match="on page 3"):
        outline(MIXED, can_see=False)


def test_what_was_filled_into_a_form_is_read():
    assert outline(pdf("Total:", field="431.20")) == ["Total:\n431.20"]


def test_letters_that_were_drawn_as_outlines_make_a_scan():
    assert outline(pdf(b"60 700 m 70 720 l 80 700 l f")) == [("high",)]


def test_lines_that_a_mail_program_put_first_change_nothing():
    file = b"Content-Type: application/pdf\r\n\r\n" + pdf("Typed")
    assert (kind_of(file), outline(file)) == ("pdf", ["Typed"])


BAD_PDFS = {
    "is empty": lambda: b"",
    "is locked with a password": lambda: pdf("Secret", trailer=LOCK),
    "is damaged": lambda: MIXED[:9000],
    "has only blank pages": lambda: pdf("", ""),
    "has 1,001 pages, and the limit is 1,000": lambda: pdf(*["a"] * 1001),
    "has 65 pages to be shown as pictures, and the limit is 64": lambda: pdf(*[b"0 0 99 99 re f"] * 65),
}


@pytest.mark.parametrize("cause", BAD_PDFS)
def test_what_cannot_be_read_is_named(cause):
    with pytest.raises(MediaError, match=cause):
        outline(BAD_PDFS[cause]())


def test_every_page_of_a_fax_is_seen_in_its_true_shape():
    pages = [Image.new("1", (400, 100), colour) for colour in (0, 1)]
    file = saved(
        pages[0], "TIFF", save_all=True, append_images=pages[1:], compression="group4", dpi=(200, 100)
    )
    seen = list(map(opened, read_tiff(file)))
    assert [(each.size, each.getpixel((9, 9))[0]) for each in seen] == [((400, 200), 0), ((400, 200), 255)]
    with pytest.raises(MediaError, match="is damaged"):
        read_tiff(file[:20])


@pytest.mark.parametrize(("orientation", "size"), [(3, (400, 200)), (6, (100, 200)), (8, (100, 200))])
def test_a_fax_that_is_turned_keeps_its_true_shape(orientation, size):
    """It is two inches by one as it is stored."""
    file = saved(Image.new("1", (400, 100)), "TIFF", dpi=(200, 100), tiffinfo={274: orientation})
    assert opened(*read_tiff(file)).size == size


@pytest.mark.parametrize(
    ("page", "format", "colour"),
    [
        (Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), "TIFF", (100, 100, 100)),
        (Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "TIFF", (255, 255, 255)),
        (Image.new("RGB", (9, 9), "blue").convert("P"), "TIFF", (0, 0, 255)),
        (Image.new("RGB", (9, 9), "blue"), "BMP", (0, 0, 255)),
    ],
)
def test_a_scanners_colours_are_kept(page, format, colour):
    file = saved(page, format)
    assert kind_of(file) == "tiff"
    assert opened(*read_tiff(file)).getpixel((4, 4)) == pytest.approx(colour, abs=2)


def test_a_word_files_table_keeps_its_rows():
    file = word("Grüße", [["Item", "Price"], ["Tea", "4.50"]], "Total: 4.50")
    assert read_word(file) == "Grüße\nItem | Price\nTea | 4.50\nTotal: 4.50"
    with pytest.raises(MediaError, match="is damaged"):
        read_word(file[:-30])


@pytest.mark.parametrize("text", ["ID3 tags", "BMW parts", "MM", "OggS", "See %PDF-1.4 here", "\ufeffHi"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_is_taken_for_no_other_kind(text, encoding):
    assert kind_of(text.encode(encoding)) is None
