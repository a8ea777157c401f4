"""Find the character encoding of a text table."""

import codecs
import re

from shardkit.errors import DataError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FILES = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xd1][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}")
# Bytes that Windows-1252 lacks, or more accented letters in a row than its languages have.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}")


def as_utf8(data: bytes, path: str) -> tuple[bytes, list[str]]:
    """The text as valid UTF-8 with no byte order marks, and a notice if its encoding had to be assumed."""
    for start, kind in _OTHER_FILES.items():
        if data.startswith(start):
            raise DataError(f"{path} is {kind}, whatever its name says. Export or unpack it as plain text first.")
    if encoding := _wide_encoding(data):
        try:
            data = data.decode(encoding).encode()
        except UnicodeDecodeError as error:
            raise DataError(
                f"{path} starts as {encoding.upper()} but is cut or damaged at byte {error.start}. "
                "Save it again as UTF-8."
            ) from error
    # Files joined with `cat` carry a mark at each join. DOS tools end a file with Ctrl-Z.
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n").removesuffix(b"\x1a")
    if (zero := data.find(b"\0")) >= 0:
        raise DataError(
            f"{path}, line {_line_at(data, zero)}: there is a zero byte, so the file is damaged or is not text. "
            "Copy or export it again."
        )
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return _from_windows(data, path, error.start)
    return data, []


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:200:2], data[1:200:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    return None


def _from_windows(data: bytes, path: str, position: int) -> tuple[bytes, list[str]]:
    origin = f"{path}, line {_line_at(data, position)}"
    nearby = data[max(0, position - 15) : position + 15]
    if _UTF8_LETTER.search(data) or _NOT_WESTERN.search(data):
        raise DataError(
            f"{origin}: {nearby.decode(errors='replace')!r} is not UTF-8, and the file is not Windows-1252 either. "
            "Save it as UTF-8 ('CSV UTF-8' in Excel)."
        )
    notice = (
        f"{origin} is not UTF-8, so the file was read as Windows-1252: {nearby.decode('cp1252')!r}. "
        "If those letters are wrong, save it as UTF-8."
    )
    return data.decode("cp1252").encode(), [notice]


def _line_at(data: bytes, position: int) -> int:
    return (data.count(b"\n", 0, position) or data.count(b"\r", 0, position)) + 1
