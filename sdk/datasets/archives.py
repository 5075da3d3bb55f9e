"""The zip files that labelling tools download."""

import atexit
import shutil
import stat
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path, PureWindowsPath

from edgecal.runtime.errors import EdgecalError

# Labels alone shrink to about a thirtieth, and photos not at all.
MOST_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 64 << 20
MOST_MEMBERS = 1_000_000


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def scratch_folder() -> Path:
    """A folder that lasts until the process ends, since callers keep the paths of its images."""
    folder = tempfile.mkdtemp(prefix="edgecal-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def unpacked(path: Path) -> Path:
    """A temporary folder with the archive's files."""
    status = path.stat()
    return _unpack(path, path.resolve(), status.st_size, status.st_mtime_ns)


@cache
def _unpack(path: Path, _place: Path, size: int, _modified: int) -> Path:
    """The unused arguments tell one archive from another in the cache."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
            _check(members, path, size)
            folder = scratch_folder() / path.stem
            folder.mkdir()
            for member in members:
                place = folder.joinpath(*PureWindowsPath(member.filename).parts)
                place.parent.mkdir(parents=True, exist_ok=True)
                # The reader stops at the size that the archive states, so that size is a true limit.
                with archive.open(member) as packed, place.open("wb") as file:
                    shutil.copyfileobj(packed, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise EdgecalError(f"{path} is not a whole zip file ({error}). Download it again.") from error
    except (OSError, RuntimeError) as error:
        raise EdgecalError(
            f"Cannot unpack {path}: {error}. Unpack it yourself, and name the folder."
        ) from error
    return folder


def _check(members: list[zipfile.ZipInfo], path: Path, size: int) -> None:
    total = sum(member.file_size for member in members)
    if total > max(MOST_EXPANSION * size, ALWAYS_ALLOWED_BYTES) or len(members) > MOST_MEMBERS:
        raise EdgecalError(
            f"{path} would expand from {size:,} to {total:,} bytes in {len(members):,} files, "
            f"past the limit of {MOST_EXPANSION} times its size or {MOST_MEMBERS:,} files. "
            "If you trust it, unpack it yourself and name the folder."
        )
    for member in members:
        name = PureWindowsPath(member.filename)
        if name.anchor or ".." in name.parts or stat.S_ISLNK(member.external_attr >> 16):
            raise EdgecalError(
                f"{path} holds {member.filename!r}, which leads out of its folder. "
                "No labelling tool writes that."
            )
    if total > shutil.disk_usage(tempfile.gettempdir()).free:
        raise EdgecalError(
            f"{path} needs {total:,} bytes in {tempfile.gettempdir()}, which has less room. "
            "Unpack it elsewhere, and name the folder."
        )
