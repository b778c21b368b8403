"""Asks the service about one row, after reading the files that it names."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from serve_app.batch.contents import Part, Reader
from serve_app.batch.errors import RowError
from serve_app.batch.files import File, check_file
from serve_app.batch.recipe import CHAT, EMBEDDINGS, TRANSCRIPTIONS, Recipe
from serve_app.batch.row import Row
from serve_app.batch.service import Response, Service


@dataclass(frozen=True)
class Asker:
    service: Service
    recipe: Recipe
    model: str
    today: str
    usual_route: str
    reader: Reader

    @classmethod
    async def of(cls, service: Service, recipe: Recipe, model: str, today: str) -> Self:
        route = await service.find_route(model, recipe)
        entry = await service.choose_model(model)  # which has been loaded by now
        can_see = route == CHAT and "image" in entry.get("input_modalities", ())
        return cls(service, recipe, model, today, route, Reader(can_see, recipe.detail, recipe.encoding))

    async def ask(self, row: Row, name: str, files: Sequence[File]) -> Response:
        """`name` is the row's custom id."""
        if files and self.recipe.asks_nothing and self.usual_route != EMBEDDINGS:
            if recording := len(files) == 1 and _as_recording(files[0]):
                return await self._post(TRANSCRIPTIONS, self.recipe.transcription(recording, name))
            raise RowError("nothing is asked about this file: give --template, --schema or --choices")
        parts = [part for file in files for part in await self._parts(file, name)]
        return await self._post(*self.recipe.request(row, name, self.usual_route, parts))

    async def _parts(self, file: File, name: str) -> list[Part]:
        """A recording becomes its transcript, since a model that is given minutes of sound at once loops."""
        if not (recording := _as_recording(file)):
            return await asyncio.to_thread(self.reader.parts, file)
        reply = await self._post(TRANSCRIPTIONS, self.recipe.transcription(recording, name))
        if reply.status != 200:
            raise RowError(reply.error["message"], reply.error["code"])
        return [reply.body["text"]]

    async def _post(self, route: str, body: dict[str, Any]) -> Response:
        return await self.service.post(route, {"today": self.today} | body | {"model": self.model})


def _as_recording(file: File) -> Path | None:
    return file if isinstance(file, Path) and check_file(file) == "recording" else None
