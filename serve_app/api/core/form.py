"""From the bytes of a multipart form to a validated schema, and its one file. Nothing touches the disk."""

import io
import math
from typing import Any

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from gemma_engine.errors import RequestError
from serve_app.api.core.admission import admission_of
from serve_app.api.core.body import Body, validated

MULTIPART = "multipart/form-data"
MAX_PARTS = 64
MAX_FIELD_BYTES = 64 << 10
_WRITTEN_BYTES = 1 << 20  # at a time, so that other threads get the GIL


async def read_form(request: Request, schema: type[Body]) -> tuple[Body, memoryview]:
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type.decode("latin-1") != MULTIPART:
        raise RequestError(f"the body must be {MULTIPART}, as `curl -F file=@NAME` sends it")
    admission = admission_of(request)
    data = admission.body
    admission.body = bytearray()
    admission.hold(len(data))
    fields, file = await admission.run(lambda: _parse(data, options.get(b"boundary")), size=len(data))
    admission.release(len(data))
    return validated(fields, schema), file


def _parse(data: bytearray, boundary: bytes | None) -> tuple[dict[str, Any], memoryview]:
    parts: list[Field | File] = []

    def take(part: Any) -> None:
        parts.append(part)
        if len(parts) > MAX_PARTS:
            raise RequestError(f"the form has more than the limit of {MAX_PARTS} parts")

    try:
        parser = FormParser(
            MULTIPART, take, take, boundary=boundary, config={"MAX_MEMORY_FILE_SIZE": math.inf}
        )
        for start in range(0, len(data), _WRITTEN_BYTES):
            parser.write(bytes(data[start : start + _WRITTEN_BYTES]))
        parser.finalize()
    except FormParserError:
        raise RequestError(f"the body is not valid {MULTIPART}") from None

    files = [part.file_object for part in parts if isinstance(part, File)]
    if len(files) != 1 or not isinstance(file := files[0], io.BytesIO):
        raise RequestError(f"the form has {len(files)} files: send one, as `curl -F file=@NAME` does", "file")
    return _fields([part for part in parts if isinstance(part, Field)]), file.getbuffer()


def _fields(parts: list[Field]) -> dict[str, Any]:
    """One that is given several values is a list, so that none of them is passed over in silence."""
    given: dict[str, set[str]] = {}
    for part in parts:
        if value := _text(part.value):
            given.setdefault(_text(part.field_name), set()).add(value)
    return {name: sorted(values) if len(values) > 1 else values.pop() for name, values in given.items()}


def _text(value: bytes | None) -> str:
    if len(value or b"") > MAX_FIELD_BYTES:
        raise RequestError(f"a field of the form is longer than the limit of {MAX_FIELD_BYTES >> 10} KiB")
    try:
        return (value or b"").decode()
    except UnicodeError:
        raise RequestError("a field of the form is not UTF-8") from None
