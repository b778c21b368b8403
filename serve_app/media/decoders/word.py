"""The text of a Word document, with its headers, footers and notes. A row of a table is one line."""

import codecs
import io
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from docx2python import docx2python

from serve_app.media.decoders import Frame, Refusal, run_confined

codecs.lookup("cp437")  # of the names in a zip file


def decode(file: BinaryIO) -> Iterator[Frame]:
    try:
        with docx2python(io.BytesIO(file.read()), duplicate_merged_cells=False) as document:
            rows = [row for table in document.document for row in table]
    except (zipfile.BadZipFile, KeyError, SyntaxError):
        raise Refusal("is damaged, or is a kind of zip file other than a Word document") from None
    lines = (" | ".join("\n".join(filter(None, cell)) for cell in row) for row in rows)
    yield Frame({}, "\n".join(filter(None, lines)).encode())


if __name__ == "__main__":
    run_confined(decode)
