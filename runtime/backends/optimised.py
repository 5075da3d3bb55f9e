"""A cache of models as ONNX Runtime has optimised them for this CPU.

Optimising takes most of a large model's start-up, and holds its weights twice. A cached model is only
mapped into memory. The cache is never needed: whatever goes wrong with it, the model loads as usual.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

FOLDER_VARIABLE = "EDGECAL_CACHE"
WEIGHTS = "weights.bin"
_GRAPH = "graph.onnx"
# Smaller models are optimised in a few hundredths of a second.
_FEWEST_BYTES = 8 << 20
_CAPACITY_BYTES = 2 << 30


def cache_folder(name: str) -> Path | None:
    """A folder of this user's alone, or None if caching is off or there can be no such folder."""
    if (chosen := os.environ.get(FOLDER_VARIABLE)) == "off":
        return None
    try:
        root = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "edgecal")
        folder = Path(root, name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    # Whoever else can write there could swap the model.
    is_shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return folder if not is_shared and os.access(folder, os.W_OK) else None


def cached_session(
    model: Path, onnxruntime: ModuleType, new_options: "Callable[[], SessionOptions]"
) -> "InferenceSession | None":
    """A CPU session from the cache, or one that has just filled it. None: open the model without it."""
    entry = CacheEntry.of(model, f"{onnxruntime.__version__} {onnxruntime.__file__}")
    if entry is None:
        return None
    providers = ["CPUExecutionProvider"]
    # ONNX Runtime's errors share no narrower base class. The usual way of opening reports a bad model.
    with suppress(Exception):
        if entry.graph.exists():
            options = new_options()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            entry.mark_used()
            return onnxruntime.InferenceSession(entry.graph, options, providers=providers)
    entry.discard()
    with suppress(Exception), entry.filling() as graph:
        options = new_options()
        options.optimized_model_filepath = str(graph)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", WEIGHTS)
        return onnxruntime.InferenceSession(model, options, providers=providers)
    return None


@dataclass(frozen=True)
class CacheEntry:
    folder: Path

    @classmethod
    def of(cls, model: Path, runtime: str) -> "CacheEntry | None":
        """Where `model` is cached for the named build of ONNX Runtime, or None if it is not to be."""
        try:
            status = model.stat()
            if not _FEWEST_BYTES <= status.st_size <= _CAPACITY_BYTES // 2:
                return None
            # The layout of the optimised weights follows the CPU's instruction sets.
            with Path("/proc/cpuinfo").open("rb") as lines:
                features = next(line for line in lines if line.startswith((b"flags", b"Features")))
        except (OSError, StopIteration):
            return None
        if (root := cache_folder("optimised-models")) is None:
            return None
        # Any write to a file moves its ctime, which cannot be set back. Hashing it would take too long.
        file = (str(model.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return cls(root / hashlib.sha256(repr((file, runtime, features)).encode()).hexdigest()[:32])

    @property
    def graph(self) -> Path:
        return self.folder / _GRAPH

    def mark_used(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """A path to write the graph to, with WEIGHTS beside it. Both then enter the cache at once."""
        draft = CacheEntry(Path(tempfile.mkdtemp(dir=self.folder.parent)))
        try:
            yield draft.graph
            # Another process may have been quicker.
            with suppress(OSError):
                for path in draft.folder.iterdir():
                    # After a power cut, unflushed weights could come back as zeros.
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
                draft.folder.rename(self.folder)
                _trim(self.folder.parent)
        finally:
            draft.discard()


def _trim(root: Path) -> None:
    """Drop the entries that were used longest ago, until the rest fit."""
    total = 0
    for folder in sorted(root.iterdir(), key=lambda folder: -folder.stat().st_mtime):
        total += sum(path.stat().st_size for path in folder.iterdir())
        if total > _CAPACITY_BYTES:
            CacheEntry(folder).discard()
