"""The picture of a page, as small as a model can still read it."""

import io

from PIL import Image

LONGEST_SIDE = 2048  # no tower looks closer

Image.init()  # it loads its codecs only when they are first needed


def as_jpeg(page: Image.Image) -> bytes:
    file = io.BytesIO()
    page.save(file, "JPEG", quality=90, subsampling="4:4:4")
    return file.getvalue()
