"""Pictures and clips travel to a replica apart from the requests that name them, and only once."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from gemma_engine.types import Medium, Request

Parcel = Mapping[bytes, Medium]  # by digest: one clip, the pixels of one view, or the views of one file


class ParcelName(NamedTuple):
    cache_scope: bytes  # or how soon it is there would tell that another key has sent the same picture
    digests: tuple[bytes, ...]


def parcels_of(request: Request) -> dict[ParcelName, Parcel]:
    by_data: dict[int, dict[bytes, Medium]] = {}
    for digest, view in request.media.items():
        by_data.setdefault(id(view.data), {})[digest] = view
    return {ParcelName(request.cache_scope, tuple(parcel)): parcel for parcel in by_data.values()}


def parcel_bytes(parcel: Parcel) -> int:
    return len(next(iter(parcel.values())).data)


def with_media(batch: Iterable[Request], parcels: Mapping[ParcelName, Parcel]) -> list[Request]:
    """The requests, each with those views of the parcels that it names."""
    by_scope: dict[bytes, dict[bytes, Medium]] = {}
    for name, parcel in parcels.items():
        by_scope.setdefault(name.cache_scope, {}).update(parcel)

    def whole(request: Request) -> Request:
        views = by_scope.get(request.cache_scope, {})
        spans = request.spans + (request.guidance.spans if request.guidance else ())
        media = {span.digest: views[span.digest] for span in spans if span.digest in views}
        return replace(request, media=media) if media else request

    return list(map(whole, batch))
