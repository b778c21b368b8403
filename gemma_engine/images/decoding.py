"""An image file as people have them, to the upright RGB picture that they see."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from gemma_engine.errors import RequestError
from gemma_engine.types import Detail

FORMATS = ("JPEG", "PNG", "GIF", "WEBP")  # Pillow's other decoders are less tried
MAX_PIXELS = 80_000_000


@dataclass(frozen=True)
class Picture:
    data: bytes = field(repr=False)  # of its file
    detail: Detail = "auto"


def read_size(picture: Picture, name: str, param: str) -> tuple[int, int]:
    """From its header, so it may yet be turned on its side. `name` is for errors."""
    with _opened(picture, name, param) as image:
        return image.size


def decode(picture: Picture, name: str, param: str) -> Image.Image:
    """Of an animation, the first frame."""
    with _opened(picture, name, param) as image:
        ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        if image.mode.startswith("I"):  # 16 bits of grey, which converting would clip to white
            levels = np.asarray(image)
            is_clear = levels == image.info.get("transparency", -1)
            image = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
        if profile:
            image = _in_srgb(image, profile)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Models learnt from sRGB. A profile that is damaged or does not fit is ignored, as in browsers."""
    with suppress(OSError, ImageCms.PyCMSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(own).startswith("sRGB"):
            return image
        if image.mode == "P" or image.has_transparency_data:
            image = image.convert("RGBA")
        mode = "RGBA" if image.mode == "RGBA" else "RGB"
        return ImageCms.profileToProfile(image, own, ImageCms.createProfile("sRGB"), outputMode=mode) or image
    return image


@contextmanager
def _opened(picture: Picture, name: str, param: str) -> Iterator[Image.Image]:
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels: scale it down"
    try:
        with Image.open(io.BytesIO(picture.data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise RequestError(too_large, param, "image_too_large")
            yield image
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RequestError(too_large, param, "image_too_large") from None
    except UnidentifiedImageError:
        message = f"{name} is not a JPEG, PNG, GIF or WebP file: convert it to one of those"
        raise RequestError(message, param, "invalid_image") from None
    except Exception as error:  # the decoders raise many kinds
        raise RequestError(f"{name} is damaged: {error}", param, "invalid_image") from None
