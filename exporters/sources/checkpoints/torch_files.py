"""Both of `torch.save`'s formats, read as plain data.

A pickle names functions for its reader to call. Here no name is ever imported: the few that describe
tensors and dictionaries get our own meaning, and every other becomes an inert `Record`.
"""

import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from edgecal.runtime.errors import EdgecalError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
# PyTorch does not compress, and a repacked file's weights would shrink by far less than this.
_MOST_EXPANSION = 4


class Record:
    """Stands for an object of any class: it keeps the class's name and the attributes, and does nothing."""

    kind = ""
    state: Any = None

    def __new__(cls, *arguments: object, **keywords: object) -> "Record":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def _ignore(self, *arguments: object) -> "Record":
        return Record()

    # What the unpickler may do to a list, a dictionary or a function.
    append = extend = __setitem__ = __call__ = _ignore

    def attribute(self, name: str) -> Any:
        return self.state.get(name) if isinstance(self.state, dict) else None


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies in its file. Calling it reads the values."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read: Callable[[str], bytes]
    path: Path

    def __call__(self) -> np.ndarray:
        try:
            content, size = self.read(self.storage.key), self.storage.dtype.itemsize
            if math.prod(self.shape) * size > len(content):
                raise ValueError("a tensor is larger than its data")
            strides = [stride * size for stride in self.strides]
            # NumPy checks that every element lies within the buffer.
            return np.ndarray(self.shape, self.storage.dtype, content, self.offset * size, strides)
        except Exception as error:  # The file may put anything in any field.
            raise _damaged(self.path, error) from error


class _Unpickler(pickle._Unpickler):
    """The Python unpickler, since one wrong byte can make the C one allocate gigabytes."""

    def __init__(self, file: IO[bytes], read: Callable[[str], bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self._read, self._path = read, path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # Each is a new function, since a pickle can also set attributes on what it names.
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: Tensor(
                storage, offset, shape, strides, self._read, self._path
            )
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Record", (Record,), {"kind": name})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":
            # The legacy format keeps a class's source code beside it.
            return pid[1]
        storage = _Storage(str(pid[2]), np.dtype(_STORAGE_TYPES[pid[1].kind]))
        self.storages[storage.key] = storage
        return storage


def load_torch_file(path: Path) -> Any:
    """What was saved: dictionaries, lists and plain values, with a `Tensor` or `Record` for all else."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        return _load_zip(path) if is_zip else _load_legacy(path)
    except Exception as error:  # A damaged pickle raises every kind.
        raise _damaged(path, error) from error


def _load_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MOST_EXPANSION * path.stat().st_size:
            raise ValueError("it expands far more than weights do")
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if not pickles:
            raise ValueError("this zip file has no data.pkl")

        def read(key: str) -> bytes:
            with zipfile.ZipFile(path) as reopened:
                return reopened.read(f"{pickles[0].removesuffix('data.pkl')}data/{key}")

        with archive.open(pickles[0]) as file:
            return _Unpickler(file, read, path).load()


def _load_legacy(path: Path) -> Any:
    """Five pickles (magic, version, system, content, storage keys), then each storage after its length."""
    spans: dict[str, tuple[int, int]] = {}

    def read(key: str) -> bytes:
        start, length = spans[key]
        with path.open("rb") as reopened:
            reopened.seek(start)
            return reopened.read(length)

    with path.open("rb") as file:

        def next_value() -> Any:
            return _Unpickler(file, read, path).load()

        if next_value() != _LEGACY_MAGIC:
            raise ValueError("it does not begin as one")
        _version, _system = next_value(), next_value()
        reader = _Unpickler(file, read, path)
        content = reader.load()
        for key in next_value():
            (elements,) = struct.unpack("<Q", file.read(8))
            spans[key] = (file.tell(), elements * reader.storages[key].dtype.itemsize)
            if file.seek(spans[key][1], 1) > path.stat().st_size:
                raise ValueError("its data ends early")
    return content


def _damaged(path: Path, error: Exception) -> EdgecalError:
    return EdgecalError(
        f"{path} is cut short or is not a PyTorch checkpoint ({str(error)[:200] or type(error).__name__}). "
        "Download it again; in a clone of a repository, run 'git lfs pull'."
    )
