"""PDFs and Word files that tests write, and the parts of messages that carry them."""

import base64
import io
import zipfile

from tests.pictures import saved

_FONT = b"/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >> >>"
LOCK = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O (%b) /U (%b) >> /ID [(a) (a)]" % (
    b"o" * 32,
    b"u" * 32,
)


def stream(content, fields=b""):
    return b"<< %b /Length %d >>\nstream\n%b\nendstream" % (fields, len(content), content)


def typed(text):
    lines = b"".join(b"(%b) '" % line.encode("cp1252") for line in text.splitlines())
    return b"BT /F 14 Tf 20 TL 60 780 Td %b ET" % lines


def pdf(*pages, trailer=b"", field=None):
    """A page is a text, a scan, a list of both, or the bytes of its operators. `field` is a form's value."""
    objects = [b"", b""]

    def add(body):
        objects.append(body)
        return b"%d 0 R" % len(objects)

    widgets = b""
    if field:
        place = b"/Rect [60 400 300 430] /DA (/F 12 Tf 0 g)"
        widgets = add(b"<< /Subtype /Widget /FT /Tx /T (total) /V (%b) %b >>" % (field.encode(), place))
    kids = []
    for page in pages:
        operators = images = b""
        for part in page if isinstance(page, list) else [page]:
            if isinstance(part, str | bytes):
                operators += typed(part) if isinstance(part, str) else part
                continue
            kind = b"/Subtype /Image /ColorSpace /DeviceRGB /BitsPerComponent 8 /Filter /DCTDecode"
            images = b"/I " + add(stream(saved(part, "JPEG"), kind + b" /Width %d /Height %d" % part.size))
            operators += b"q 595 0 0 842 0 0 cm /I Do Q "
        own = b"/Resources << %b /XObject << %b >> >> /Annots [%b]" % (_FONT, images, widgets)
        content = add(stream(operators))
        kids.append(
            add(b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Contents %b %b >>" % (content, own))
        )
    objects[0] = b"<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [%b] /DR << %b >> >> >>" % (
        widgets,
        _FONT,
    )
    objects[1] = b"<< /Type /Pages /Count %d /Kids [%b] >>" % (len(kids), b" ".join(kids))
    return _with_index(objects, trailer)


def _with_index(objects, trailer):
    file = bytearray(b"%PDF-1.4\n")
    index = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        index += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    ending = b"trailer\n<< /Size %d /Root 1 0 R %b >>\nstartxref\n%d\n%%%%EOF\n"
    return bytes(file + index + ending % (len(objects) + 1, trailer, len(file)))


def word(*blocks):
    """A block is a paragraph's text, or a table's rows."""

    def block(each):
        if isinstance(each, str):
            return f"<w:p><w:r><w:t>{each}</w:t></w:r></w:p>"
        rows = ("".join(f"<w:tc>{block(cell)}</w:tc>" for cell in row) for row in each)
        return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in rows)}</w:tbl>"

    schemas = "http://schemas.openxmlformats.org"
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "_rels/.rels",
            f'<Relationships xmlns="{schemas}/package/2006/relationships"><Relationship Id="rId1" '
            f'Type="{schemas}/officeDocument/2006/relationships/officeDocument" Target="word/document.xml"/>'
            "</Relationships>",
        )
        archive.writestr(
            "word/document.xml",
            f'<w:document xmlns:w="{schemas}/wordprocessingml/2006/main" '
            f'xmlns:r="{schemas}/officeDocument/2006/relationships">'
            f"<w:body>{''.join(map(block, blocks))}</w:body></w:document>",
        )
    return file.getvalue()


def pdf_url(file):
    return f"data:application/pdf;base64,{base64.b64encode(file).decode()}"


def file_part(file, **fields):
    return {"type": "file", "file": {"file_data": pdf_url(file), **fields}}
