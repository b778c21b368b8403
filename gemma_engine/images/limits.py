"""How many images a prompt may have, and how many tokens they take, by their headers alone."""

import math
from collections.abc import Sequence
from functools import partial

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import ContextError, RequestError
from gemma_engine.images.decoding import Header, Picture, read_header
from gemma_engine.models import VISIONS
from gemma_engine.types import TowerConfig

MAX_IMAGES = 64  # these two for one prompt
MAX_TOTAL_PIXELS = 400_000_000


def check_pictures(card: ModelCard, pictures: Sequence[Picture], param: str) -> int:
    """Gives the most memory that decoding any of them takes."""
    tower = card.require_tower(param)
    if len(pictures) > MAX_IMAGES:
        raise RequestError(f"there are {len(pictures)} images, and the limit is {MAX_IMAGES}", param)
    headers = [read_header(picture, f"image {number}", param) for number, picture in enumerate(pictures, 1)]
    if sum(math.prod(header.size) for header in headers) > MAX_TOTAL_PIXELS:
        message = (
            f"the images have more than the limit of {MAX_TOTAL_PIXELS:,} pixels in all: scale them down"
        )
        raise RequestError(message, param, "image_too_large")
    tokens = sum(map(partial(count_tokens, tower), pictures, headers))
    if tokens > card.context:
        reason = f"the images alone need {tokens}: send fewer, or a lower detail"
        raise ContextError(card.context, reason, param, tokens)
    return max(header.decoding_bytes for header in headers)


def count_tokens(tower: TowerConfig, picture: Picture, header: Header) -> int:
    return sum(VISIONS[tower.kind].layout(tower, header.size, picture.detail).tokens)
