"""The pages of a TIFF, or a BMP, as the pictures that the service takes."""

from collections.abc import Iterator
from typing import BinaryIO

from PIL import ExifTags, Image, ImageOps, ImageSequence

from serve_app.media.decoders import Frame, Refusal, run_confined
from serve_app.media.decoders.pages import LONGEST_SIDE, as_jpeg

_ON_ITS_SIDE = 5, 6, 7, 8  # orientations


def decode(file: BinaryIO, most_pictures: int) -> Iterator[Frame]:
    try:
        with Image.open(file, formats=("TIFF", "BMP")) as image:
            if (count := getattr(image, "n_frames", 1)) > most_pictures:
                raise Refusal(f"has {count} pages, and the limit is {most_pictures}", "file_too_large")
            for page in ImageSequence.Iterator(image):
                yield Frame({}, as_jpeg(_as_seen(page)))
    except Image.DecompressionBombError:
        raise Refusal("has too many pixels: scale it down", "file_too_large") from None
    except OSError:
        raise Refusal("is damaged") from None


def _as_seen(page: Image.Image) -> Image.Image:
    across, down = map(float, page.info.get("dpi", (1, 1)))
    if page.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE:
        across, down = down, across
    ImageOps.exif_transpose(page, in_place=True)
    stretch = across / down if across > 0 and down > 0 else 1  # a fax has tall pixels
    width, height = page.width, page.height * stretch
    scale = min(1, LONGEST_SIDE / max(width, height))
    if page.mode.startswith("I;16"):  # which converting would clip to white
        page = page.convert("I").point(lambda level: level / 257)
    mode = "RGBA" if page.has_transparency_data else Image.getmodebase(page.mode).replace("P", "RGB")
    size = max(1, round(width * scale)), max(1, round(height * scale))
    small = (page if page.mode == mode else page.convert(mode)).resize(size, Image.Resampling.LANCZOS)
    flat = Image.alpha_composite(Image.new("RGBA", size, "white"), small.convert("RGBA"))
    return flat.convert("RGB")


if __name__ == "__main__":
    run_confined(decode)
