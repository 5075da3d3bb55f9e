"""Reading and atomic writing, with errors that name the file."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from edgecal.runtime.errors import EdgecalError

PathLike = str | os.PathLike[str]
Schema = TypeVar("Schema")
# Scores and photos compress a few times at best, so only a crafted file passes both of these.
_MOST_EXPANSION, _ALWAYS_EXPANDED_BYTES = 50, 256 << 20


def read_bytes(path: PathLike, kind: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise EdgecalError(f"Cannot read the {kind} {path}: {error.strerror}.") from error


def read_text(path: PathLike, kind: str) -> str:
    try:
        return read_bytes(path, kind).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise EdgecalError(f"The {kind} {path} is not UTF-8 text. Save it as UTF-8.") from error


def read_arrays(path: PathLike, kind: str) -> dict[str, np.ndarray]:
    import zipfile

    try:
        with Path(path).open("rb") as stream, zipfile.ZipFile(stream) as archive:
            expanded = sum(member.file_size for member in archive.infolist())
            if expanded > max(_ALWAYS_EXPANDED_BYTES, _MOST_EXPANSION * os.fstat(stream.fileno()).st_size):
                raise EdgecalError(
                    f"The {kind} {path} would expand to {expanded >> 20:,} MiB, which is far more than any "
                    f"{kind} of its size does. Make it again with edgecal."
                )
            arrays = {}
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
            return arrays
    except OSError as error:
        raise EdgecalError(f"Cannot read the {kind} {path}: {error.strerror or error}.") from error
    except EdgecalError:
        raise
    except Exception as error:  # A false header makes NumPy and zipfile raise a dozen kinds.
        raise EdgecalError(f"The {kind} {path} is cut short or is not an NPZ file: {error}.") from error


def decode_json(text: str | bytes, schema: type[Schema], what: str) -> Schema:
    try:
        # Not strict, since labelling tools write 1 for true and "12" for 12.
        return msgspec.json.decode(text, type=schema, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise EdgecalError(f"{what} is not valid: {error}.") from error


class _Header(msgspec.Struct):
    format: str = ""
    version: int = 0


def stated_format(path: Path) -> str:
    """The `format` of a JSON document, or "" for any other file."""
    try:
        return decode_json(read_text(path, "file"), _Header, str(path)).format
    except EdgecalError:
        return ""


def decode_versioned(text: str | bytes, schema: type[Schema], kind: str, newest: int, what: str) -> Schema:
    """Decode one of our JSON documents, naming another kind or a newer version before any detail."""
    header = decode_json(text, _Header, what)
    if header.format != f"edgecal.{kind}":
        raise EdgecalError(f"{what} is not an edgecal {kind}: its format is {header.format or 'not given'}.")
    if header.version > newest:
        raise EdgecalError(
            f"{what} has format version {header.version}; this release reads up to {newest}. Upgrade edgecal."
        )
    return decode_json(text, schema, what)
