"""Whether a video file is as long as its own headers say. Decoders end early without a word if it is not."""

from pathlib import Path
from typing import BinaryIO

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MP4_BOXES = (
    b"ftyp",
    b"moov",
    b"mdat",
    b"moof",
    b"free",
    b"skip",
    b"wide",
    b"styp",
    b"sidx",
    b"mfra",
    b"uuid",
)
_TS_SYNC, _TS_PACKET = 0x47, 188


def is_whole(path: Path) -> bool | None:
    """None where the container does not say."""
    length = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(3 * _TS_PACKET)
        if start[4:8] in _MP4_BOXES:
            return _mp4_end(file) <= length
        if start[:4] == b"RIFF":
            return _riff_end(file) <= length
        if start[:4] == _MATROSKA:
            return _matroska_end(start) <= length
        if start[::_TS_PACKET] == bytes([_TS_SYNC] * 3):
            return length % _TS_PACKET == 0
    return None


def _mp4_end(file: BinaryIO) -> int:
    """Where the last box should end. Bytes after it that are no box, as some cameras add, are ignored."""
    end = 0
    while (header := _read_at(file, end, 16))[4:8] in _MP4_BOXES:
        size = int.from_bytes(header[:4], "big")
        size = int.from_bytes(header[8:], "big") if size == 1 else size
        if size < 8:  # It runs to the end of the file, wherever that is.
            break
        end += size
    return end


def _riff_end(file: BinaryIO) -> int:
    end = 0
    while (header := _read_at(file, end, 8))[:4] == b"RIFF":
        size = int.from_bytes(header[4:], "little")
        if size == 0xFFFFFFFF:  # It was written to a pipe, so its size was never filled in.
            break
        end += 8 + size
    return end


def _matroska_end(start: bytes) -> int:
    place = start.find(_SEGMENT) + len(_SEGMENT)
    if not len(_SEGMENT) <= place < len(start):
        return 0
    # The first byte's leading zeros give the width of the size; all ones mean that it is not known.
    width = 9 - start[place].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(start[place : place + width], "big") & unknown
    return 0 if size == unknown else place + width + size


def _read_at(file: BinaryIO, place: int, count: int) -> bytes:
    file.seek(min(place, file.seek(0, 2)))
    return file.read(count)
