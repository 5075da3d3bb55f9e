"""The one rule for every file that edgecal writes.

An output may replace only an earlier output of its own kind, unless the user asks to overwrite. An
input is never replaced, and one name cannot serve two outputs. Pipes and devices are written
through. Any other file changes only once its new content is whole.
"""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.kinds import Kind
from edgecal.runtime.errors import EdgecalError

# A file's device and inode, which all of its names share, or the full path of one that is yet to be.
_FileKey = tuple[int, int] | str


@dataclass(frozen=True)
class Output:
    """A path that has passed the rule. `Outputs.claim` and `as_output` make one."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def write(self, content: bytes) -> None:
        with self.open() as file:
            file.write(content)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A file that takes the output's place if the block succeeds."""
        if is_stream(self.path):
            with self.append() as file:
                yield file
        else:
            with self.scratch() as scratch, scratch.open("wb") as file:
                yield file

    @contextmanager
    def append(self) -> Iterator[BinaryIO]:
        """The output itself, at its end: for a log, which must outlast a kill."""
        with naming_failures(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                yield file

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """As `open`, for a library that wants a path."""
        with self.draft() as draft:
            yield draft.path
            draft.publish(self)

    @contextmanager
    def draft(self) -> Iterator["Draft"]:
        """A file to work in. It is deleted when the block ends, unless it was published."""
        with naming_failures(self.path):
            # A link stays a link, and the file behind it gets the content.
            folder = Path(tempfile.gettempdir()) if is_stream(self.path) else self.path.resolve().parent
            folder.mkdir(parents=True, exist_ok=True)
            # The suffix stays last, since some writers choose their format by it.
            draft = Draft(folder / f".{os.urandom(6).hex()}.draft{self.path.suffix}")
            try:
                draft.path.touch(0o600 if is_stream(self.path) else 0o666)
                yield draft
            finally:
                draft.path.unlink(missing_ok=True)

    def for_unfinished_work(self) -> "Output":
        """This output if it is free, or else a free name beside it: a part must not replace a whole."""
        if is_stream(self.path) or not self.path.exists() or self.path.stat().st_size == 0:
            return self
        place = self.path.resolve() if self.path.is_symlink() else self.path
        marks = (".partial" if number == 1 else f".partial-{number}" for number in count(1))
        names = (place.with_name(f"{place.stem}{mark}{place.suffix}") for mark in marks)
        return Output(next(name for name in names if not os.path.lexists(name)))


@dataclass(frozen=True)
class Draft:
    path: Path

    def publish(self, output: Output) -> None:
        if is_stream(output.path):
            with self.path.open("rb") as whole, output.append() as file:
                shutil.copyfileobj(whole, file)
            return
        place = output.path.resolve()
        if place.exists():
            _prepare_to_replace(place, self.path)
        self.path.replace(place)


class Outputs:
    """The files of one job. Claim each output before any long work, so that a refusal wastes none."""

    def __init__(self, inputs: Iterable[object] = (), overwrite: bool = False) -> None:
        """Of `inputs`, only paths count, so a call may pass None or a loaded object as it got it."""
        self._overwrite = overwrite
        self._inputs: set[_FileKey] = set()
        self._claimed: dict[_FileKey, Path] = {}
        self._tried_folders: set[Path] = set()
        self.protect(inputs)

    def protect(self, inputs: Iterable[object]) -> None:
        """Add inputs that came to light later, such as a data set's images."""
        for path in inputs:
            if isinstance(path, str | os.PathLike) and os.path.isfile(path):  # noqa: PTH113 (never raises)
                key = _file_key(Path(path))
                self._inputs.add(key)
                if key in self._claimed:
                    raise _replaces_an_input(self._claimed[key])

    def claim(self, path: PathLike, kind: Kind) -> Output:
        """The output at `path`, or an EdgecalError that says why it must not be written."""
        output = self.check(path, kind)
        self._claimed[_file_key(output.path)] = output.path
        return output

    def check(self, path: PathLike, kind: Kind) -> Output:
        """As `claim`, but not remembered: for the numbered files of a job that may have no end."""
        place = Path(path)
        with naming_failures(place):
            key = _file_key(place)
            if key in self._inputs:
                raise _replaces_an_input(place)
            if key in self._claimed:
                raise EdgecalError(f"{place} is named for two outputs. Give each a name of its own.")
            if place.is_dir():
                raise EdgecalError(f"Cannot write {place}: it is a folder. Name a file.")
            if not is_stream(place):
                if not (self._overwrite or isinstance(path, Output) or _may_replace(place, kind)):
                    raise EdgecalError(
                        f"{place} exists, and is not an earlier {kind.name} that edgecal wrote. "
                        "Choose another name, or add --overwrite to replace it."
                    )
                if place.parent not in self._tried_folders:
                    _try_folder(place.resolve())
                    self._tried_folders.add(place.parent)
        return Output(place)


def as_output(path: PathLike, kind: Kind, overwrite: bool = False) -> Output:
    """For a function that writes one file. An output that its caller has claimed is taken as it is."""
    return path if isinstance(path, Output) else Outputs(overwrite=overwrite).claim(path, kind)


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device, or names one of this process's open files."""
    if path.absolute().parent in (Path("/dev/fd"), Path("/proc/self/fd")):
        return True
    if str(path) in ("/dev/stdout", "/dev/stderr"):
        return True
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
        reason = "a part of that path is a file" if in_the_way else error.strerror or error
        raise EdgecalError(f"Cannot write {path}: {reason}. Choose another output path.") from error


def _file_key(path: Path) -> _FileKey:
    if not path.exists():
        return os.path.realpath(path)
    status = path.stat()
    return status.st_dev, status.st_ino


def _may_replace(path: Path, kind: Kind) -> bool:
    # An empty file, as mktemp leaves it, holds nothing to lose.
    return not path.exists() or path.stat().st_size == 0 or kind.includes(path)


def _try_folder(place: Path) -> None:
    """Raise what writing would, without leaving a new folder behind."""
    nearest = next(folder for folder in place.parents if folder.exists())
    tempfile.TemporaryFile(dir=nearest).close()


def _prepare_to_replace(old: Path, new: Path) -> None:
    """Keep the permissions, and reach the disk first: after a power cut, one of the two must be whole."""
    with new.open("rb+") as file:
        os.fsync(file.fileno())
    with suppress(OSError):  # Some file systems have no permissions.
        new.chmod(stat.S_IMODE(old.stat().st_mode))


def _replaces_an_input(path: Path) -> EdgecalError:
    return EdgecalError(f"The output {path} would replace an input. Choose another output path.")
