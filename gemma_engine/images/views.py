"""From a picture to its views. A chat sends all its pictures at every turn, but each is decoded only once.

After that only its views' digests are needed, to find their pages in the cache. A replica that lacks those
decodes the file itself.
"""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from gemma_engine.images.decoding import Picture, decode, read_header
from gemma_engine.loading.memory_plan import DECODING_BYTES
from gemma_engine.models import VISIONS
from gemma_engine.models.common import Layout
from gemma_engine.system.recent import Recent
from gemma_engine.types import TowerConfig, UndecodedView, View

REMEMBERED_PICTURES = 16_384  # at about a kilobyte each


class Views(NamedTuple):
    layout: Layout
    views: list[tuple[bytes, View | UndecodedView]]  # each after its digest


@dataclass(frozen=True)
class _ViewInFile:
    size: tuple[int, int]
    tower: TowerConfig
    picture: Picture
    number: int  # among the picture's views

    @property
    def data(self) -> bytes:
        return self.picture.data

    def decode(self) -> View:
        return _latest_views(self.tower, self.picture)[self.number]


class _Outline(NamedTuple):
    layout: Layout
    views: list[tuple[bytes, tuple[int, int]]]  # the digest and size of each


_outlines = Recent[_Outline](REMEMBERED_PICTURES)


def views_of(
    tower: TowerConfig, picture: Picture, scope: bytes, name: str, param: str, pixel_bytes: float
) -> Views:
    """Its views stay in its file if it is known, or if they take more than `pixel_bytes`.

    A picture is remembered within one cache scope, or the speed would tell who else has sent it.
    """
    key = scope, tower, picture.detail, hashlib.sha256(picture.data).digest()
    # A replica's plan has room to decode a photo, but not the very largest pictures.
    may_stay_in_file = read_header(picture, name, param).decoding_bytes <= DECODING_BYTES
    outline = _outlines.get(key)
    if outline and may_stay_in_file:
        return _in_file(tower, picture, outline)

    layout, views = _decode(tower, picture, name, param)
    decoded = Views(layout, [(view.digest(), view) for view in views])
    outline = _Outline(layout, [(digest, view.size) for digest, view in decoded.views])
    _outlines.keep(key, outline)
    if may_stay_in_file and sum(len(view.pixels) for view in views) > pixel_bytes:
        return _in_file(tower, picture, outline)
    return decoded


def _in_file(tower: TowerConfig, picture: Picture, outline: _Outline) -> Views:
    numbered = enumerate(outline.views)
    views = [(digest, _ViewInFile(size, tower, picture, number)) for number, (digest, size) in numbered]
    return Views(outline.layout, [*views])


def _decode(tower: TowerConfig, picture: Picture, name: str, param: str) -> tuple[Layout, list[View]]:
    vision = VISIONS[tower.kind]
    image = decode(picture, name, param)
    views = [View(each.size, each.tobytes()) for each in vision.views(tower, image, picture.detail)]
    return vision.layout(tower, image.size, picture.detail), views


@lru_cache(1)  # since a picture's views are asked for one after another
def _latest_views(tower: TowerConfig, picture: Picture) -> list[View]:
    return _decode(tower, picture, "an image", "messages")[1]
