"""Pictures that tests draw, and the messages that carry them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def blobs(seed, width, height):
    """Patches of colour, with no symmetry. No filter makes them, so every Pillow gives the same."""
    colours = np.random.RandomState(seed).randint(0, 256, (height // 7 + 1, width // 9 + 1, 3), np.uint8)
    return Image.fromarray(colours.repeat(7, 0).repeat(9, 1)[:height, :width])


def sign(word, size=(640, 200)):
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[1] // 2)
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), word, "black", font, anchor="mm")
    return image


def disc(colour):
    image = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(image).ellipse((60, 60, 340, 340), colour)
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def user(*parts, detail="auto"):
    """A message of OpenAI's, from texts and from images or their files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part), "detail": detail}}
        for part in parts
    ]
    return {"role": "user", "content": content}
