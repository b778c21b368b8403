"""What kind of file some bytes are. Clients and file names are often wrong about that."""

import re
from typing import Literal

Kind = Literal["pdf", "picture", "tiff", "recording", "zip"]

HEAD_BYTES = 1024  # that tell

_SIGNATURES: dict[Kind, bytes] = {
    "picture": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP",
    "tiff": rb"II[*+]\0|MM\0[*+]|BM....\0\0\0\0",  # and BMP
    # Not \xff\xfe, which would be MP1, and starts a text in UTF-16. Nor photos in an MP4's box.
    "recording": rb"R(IFF|F64)....WAVE|ID3[\x02-\x04]|\xff[\xe2\xe3\xf0-\xf3\xf8-\xfb]|fLaC[\0\x80]|OggS\0"
    rb"|\x1aE\xdf\xa3|\0...ftyp(?!hei|mif1|avif)",
    "zip": rb"PK\x03\x04",
    "pdf": rb".*%PDF-\d\.\d *[\r\n%]",  # which mail programs put their own lines before
}


def kind_of(data: bytes) -> Kind | None:
    head = data[:HEAD_BYTES]
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)
