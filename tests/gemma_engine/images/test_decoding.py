"""Photos as people have them give the picture that people see."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from gemma_engine.errors import RequestError
from gemma_engine.images.decoding import Picture, decode, read_header
from tests.pictures import blobs, saved

UPRIGHT = blobs(0, 45, 28)


def pixels(data):
    image = decode(Picture(data), "image 1", "messages")
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize(("orientation", "quarters"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_turns_it_upright(format, orientation, quarters):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.rot90(UPRIGHT, quarters))
    data = saved(stored, format, exif=exif, lossless=True, quality=100, subsampling=0)
    assert np.abs(pixels(data) - UPRIGHT).max() <= (5 if format == "JPEG" else 0)


def exif_of(*entries):
    """Each is a tag, its type, a count and four bytes."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


ON_ITS_SIDE = ExifTags.Base.Orientation, 3, 1, b"\6"


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize(
    ("exif", "quarters"),
    [
        (b"Exif\0\0not a TIFF header", 0),
        (exif_of(ON_ITS_SIDE, (ExifTags.Base.XResolution, 2, 3, b"72")), 1),
        (exif_of(ON_ITS_SIDE, (ExifTags.Base.ResolutionUnit, 2, 2, b"2")), 1),
    ],
    ids=["unreadable", "text for a fraction", "text for an integer"],
)
def test_faulty_exif_does_not_spoil_a_picture(format, exif, quarters):
    stored = Image.fromarray(np.rot90(UPRIGHT, quarters))
    data = saved(stored, format, exif=exif, lossless=True, quality=100, subsampling=0)
    assert np.abs(pixels(data) - UPRIGHT).max() <= (5 if format == "JPEG" else 0)


def profile_with_swapped_red_and_blue():
    """sRGB's, under another name. The tags of its red and blue primaries have changed places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colours_are_those_that_its_profile_means(mode):
    image = Image.new("RGB", (1, 1), (204, 51, 0)).convert(mode)
    swapped = saved(image, icc_profile=profile_with_swapped_red_and_blue())
    assert np.abs(pixels(swapped) - [0, 51, 204]).max() <= 1
    assert pixels(saved(image, icc_profile=b"damaged")).tolist() == [[[204, 51, 0]]]


def with_clear_entry(format):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([0, 0, 0, 200, 0, 0])
    return saved(image, format, transparency=0)


WHITE, RED = [255] * 3, [200, 0, 0]
DEEP = Image.fromarray(np.array([[0x1234, 0x8000]], np.uint16))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(Image.frombytes("RGBA", (2, 1), bytes([0, 0, 0, 0, 0, 0, 0, 51]))), [WHITE, [204] * 3]),
        (saved(Image.frombytes("LA", (2, 1), bytes([0, 0, 9, 255]))), [WHITE, [9] * 3]),
        (with_clear_entry("PNG"), [WHITE, RED]),
        (with_clear_entry("GIF"), [WHITE, RED]),
        (saved(Image.frombytes("L", (2, 1), bytes([7, 99]))), [[7] * 3, [99] * 3]),
        (saved(Image.frombytes("1", (2, 1), b"\x80")), [WHITE, [0] * 3]),
        (saved(DEEP), [[0x12] * 3, [0x80] * 3]),
        (saved(DEEP, transparency=0x1234), [WHITE, [0x80] * 3]),
        (saved(Image.new("CMYK", (2, 1), (0, 255, 255, 55)), "JPEG", quality=100), [RED, RED]),
        (
            saved(
                Image.new("RGB", (2, 1), "white"),
                "GIF",
                append_images=[Image.new("RGB", (2, 1))],
                save_all=True,
            ),
            [WHITE] * 2,
        ),
        (
            saved(
                Image.new("RGB", (2, 1), "white"),
                "MPO",
                append_images=[Image.new("RGB", (2, 1))],
                save_all=True,
            ),
            [WHITE] * 2,
        ),
    ],
    ids=[
        "alpha",
        "grey-alpha",
        "palette",
        "gif",
        "grey",
        "1-bit",
        "16-bit",
        "16-bit-key",
        "cmyk",
        "animation",
        "stereo",
    ],
)
def test_every_mode_becomes_rgb_over_white(data, expected):
    assert pixels(data).tolist() == [expected]


def claiming(width, height):
    """A PNG file with the pixels of a far smaller one."""
    data = saved(UPRIGHT)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        *(
            (claiming(side, side), "more than the limit of 80,000,000 pixels")
            for side in (9000, 10_000, 60_000)
        ),
        *((saved(UPRIGHT, format), "not a JPEG, PNG, GIF or WebP") for format in ("BMP", "TIFF", "PDF")),
        (b"", "not a JPEG"),
    ],
    ids=range(7),
)
def test_the_header_is_enough_to_refuse(data, cause):
    with pytest.raises(RequestError, match=f"image 2 .*{cause}"):
        read_header(Picture(data), "image 2", "messages")


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_half_a_file_is_damaged(format):
    data = saved(blobs(0, 300, 300), format)
    with pytest.raises(RequestError, match="image 1 is damaged"):
        pixels(data[: len(data) // 2])


def test_a_thin_picture_is_refused_by_its_length():
    with pytest.raises(RequestError, match="a side of more than the limit of 65,535"):
        read_header(Picture(claiming(1, 70_000_000)), "image 1", "messages")


def test_strips_give_what_the_whole_picture_would(monkeypatch):
    image = UPRIGHT.copy()
    image.putalpha(blobs(1, *image.size).convert("L"))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    monkeypatch.setattr("gemma_engine.images.decoding._STRIP_PIXELS", 5 * image.width)
    assert np.array_equal(pixels(saved(image)), expected)


MEASURE_DECODING = """
import re, sys
from pathlib import Path
from gemma_engine.images.decoding import Picture, decode

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

picture = Picture(sys.stdin.buffer.read())
before = status("VmRSS")
decode(picture, "", "").resize((896, 896))
print(status("VmHWM") - before)
"""


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("I;16", "PNG"), ("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "WEBP")],
)
def test_decoding_takes_no_more_memory_than_the_header_tells(mode, format):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    options = {"exif": exif, "progressive": True, "subsampling": 0, "compress_level": 1, "method": 0}
    data = saved(Image.new(mode, (5000, 4000)), format, **options)
    taken = int(subprocess.check_output([sys.executable, "-c", MEASURE_DECODING], input=data))
    told = read_header(Picture(data), "image 1", "messages").decoding_bytes
    assert told / 3 < taken < told
