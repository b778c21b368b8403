"""An image file as people have them, to the upright RGB picture that they see."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from gemma_engine.errors import RequestError
from gemma_engine.types import Detail

FORMATS = ("JPEG", "PNG", "GIF", "WEBP")  # Pillow's other decoders are less tried
MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # as in JPEG. Resizing takes memory for each row and column, however thin they are

_STRIP_PIXELS = 1 << 20  # that are converted at a time
# At the peak. Pillow keeps a pixel in four bytes, turning makes a copy, and a decoder has buffers of its own.
_BYTES_PER_PIXEL = 10
_BYTES_PER_WEBP_PIXEL = 17
_BYTES_PER_CMYK_PIXEL = 13
_BYTES_PER_RESIZED_ROW = 8192  # it is resized across first
_BYTES_FOR_VIEWS = 64 << 20
# Viewers ignore faulty tags. Pillow fails on most as it writes them back, by when it has turned the picture.
_EXIF_FAULTS = (
    SyntaxError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    struct.error,
)


@dataclass(frozen=True)
class Picture:
    data: bytes = field(repr=False)  # of its file
    detail: Detail = "auto"


class PictureError(RequestError):
    def __init__(self, picture: Picture, message: str, param: str, code: str) -> None:
        super().__init__(message, param, code)
        self.picture = picture


class Header(NamedTuple):
    size: tuple[int, int]  # it may yet be turned on its side
    decoding_bytes: int  # the most memory that the way from its file to its views takes


def read_header(picture: Picture, name: str, param: str) -> Header:
    """`name` is for errors."""
    with _opened(picture, name, param) as image:
        pixels = image.width * image.height
        each = _BYTES_PER_CMYK_PIXEL if image.mode == "CMYK" else _BYTES_PER_PIXEL
        decoding = pixels * (_BYTES_PER_WEBP_PIXEL if image.format == "WEBP" else each)
        resizing = 6 * pixels + _BYTES_PER_RESIZED_ROW * max(image.size)  # the picture, and half as a crop
        return Header(image.size, max(decoding, resizing) + _BYTES_FOR_VIEWS)


def decode(picture: Picture, name: str, param: str) -> Image.Image:
    """Of an animation, the first frame."""
    with _opened(picture, name, param) as image:
        image.load()
        with suppress(*_EXIF_FAULTS):
            ImageOps.exif_transpose(image, in_place=True)
        to_srgb = _srgb_transform(image)
        if image.mode == "RGB" and not (to_srgb or image.has_transparency_data):
            return image
        # By strips, since each step makes a copy of what it is given.
        flat = Image.new("RGB", image.size)
        rows = _STRIP_PIXELS // image.width
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            flat.paste(_flattened(strip, to_srgb), (0, top))
        return flat


def _flattened(image: Image.Image, to_srgb: ImageCms.ImageCmsTransform | None) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which converting would clip to white
        levels = np.asarray(image)
        is_clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
    if to_srgb:
        image = to_srgb.apply(image.convert(to_srgb.input_mode))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Models learnt from sRGB. A profile that is damaged or does not fit is ignored, as in browsers."""
    if not (profile := image.info.get("icc_profile")):
        return None
    mode = image.mode
    if mode.startswith("I"):
        mode = "L"
    elif mode == "P" or image.has_transparency_data:
        mode = "RGBA"
    with suppress(OSError, ImageCms.PyCMSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(own).startswith("sRGB"):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(own, srgb, mode, "RGBA" if mode == "RGBA" else "RGB")
    return None


@contextmanager
def _opened(picture: Picture, name: str, param: str) -> Iterator[Image.Image]:
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels: scale it down"
    try:
        with Image.open(io.BytesIO(picture.data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise PictureError(picture, too_large, param, "image_too_large")
            if max(image.size) > MAX_SIDE:
                message = f"{name} has a side of more than the limit of {MAX_SIDE:,} pixels: scale it down"
                raise PictureError(picture, message, param, "image_too_large")
            yield image
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise PictureError(picture, too_large, param, "image_too_large") from None
    except UnidentifiedImageError:
        message = f"{name} is not a JPEG, PNG, GIF or WebP file: convert it to one of those"
        raise PictureError(picture, message, param, "invalid_image") from None
    except Exception as error:  # the decoders raise many kinds
        raise PictureError(picture, f"{name} is damaged: {error}", param, "invalid_image") from None
