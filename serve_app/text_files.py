"""Small text files, as people save them."""

import codecs
from pathlib import Path


def read_text(path: Path) -> str:
    data = path.expanduser().read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
