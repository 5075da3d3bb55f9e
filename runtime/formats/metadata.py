"""Reading an ONNX file's metadata with neither onnx, which a device lacks, nor ONNX Runtime.

An ONNX file is one protocol buffer. Only its top level is walked, so the weights are never read.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import METADATA_KEY, ModelSpec

# Field numbers in onnx.proto: of ModelProto, then of its metadata's entries.
_GRAPH, _METADATA = 7, 14
_KEY, _VALUE = 1, 2
# The wire types that a ModelProto uses.
_INTEGER, _BYTES = 0, 2
_LONGEST_INTEGER_BYTES = 10
# Far more than any model has at its top level; a large file of something else is refused at once.
_MOST_FIELDS = 100_000


class NotExported(EdgecalError):
    """The file is an ONNX model, but not one of ours."""


def read_metadata(model: PathLike) -> dict[str, str]:
    if not Path(model).is_file():
        raise EdgecalError(f"The model {model} is not a file.")
    try:
        with Path(model).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            fields = list(_fields(content, slice(0, len(content))))
            if not any(number == _GRAPH for number, _ in fields):
                raise ValueError("it holds no graph")
            entries = [dict(_fields(content, span)) for number, span in fields if number == _METADATA]
            return {_text(content, entry, _KEY): _text(content, entry, _VALUE) for entry in entries}
    except OSError as error:
        raise EdgecalError(f"Cannot read the model {model}: {error.strerror}.") from error
    except ValueError as error:
        raise EdgecalError(f"The model {model} is cut short or is not a valid ONNX file: {error}.") from error


def read_spec(model: PathLike) -> ModelSpec:
    """An exported ONNX file's description, without preparing to run it."""
    description = read_metadata(model).get(METADATA_KEY)
    if description is None:
        raise NotExported(
            f"{model} was not exported by edgecal. Run 'edgecal calibrate' or 'edgecal export'."
        )
    return ModelSpec.decode(description, str(model))


def _text(content: mmap.mmap, entry: dict[int, slice], number: int) -> str:
    return content[entry[number]].decode(errors="replace") if number in entry else ""


def _fields(content: mmap.mmap, message: slice) -> Iterator[tuple[int, slice]]:
    """The number and place of each field of `message` that holds text, bytes or another message."""
    at = message.start
    for _ in range(_MOST_FIELDS):
        if at == message.stop:
            return
        tag, at = _integer(content, at, message.stop)
        number, wire_type = divmod(tag, 8)
        if number == 0 or wire_type not in (_INTEGER, _BYTES):
            break
        value, at = _integer(content, at, message.stop)
        if wire_type == _BYTES:
            if at + value > message.stop:
                raise ValueError("it ends in the middle of a field")
            yield number, slice(at, at + value)
            at += value
    raise ValueError("it is not laid out as one")


def _integer(content: mmap.mmap, start: int, stop: int) -> tuple[int, int]:
    """A variable-length integer, seven bits to the byte, and where it ends."""
    value = 0
    for place, byte in enumerate(content[start : min(start + _LONGEST_INTEGER_BYTES, stop)]):
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, start + place + 1
    raise ValueError("it ends in the middle of a number")
