"""Moving an engine's inputs and outputs between the host and the GPU."""

import ctypes
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from edgecal.runtime.engine.nvidia import Cuda
from edgecal.runtime.formats.spec import DETECTIONS

# Outputs up to this size, the counts and flags, cost less to copy than to ask for.
_SMALL_BYTES = 256
# Two frames that `prefetch` holds, one that it is making, and one that is running.
_STAGED_FRAMES = 4


@dataclass(frozen=True)
class Buffer:
    host: np.ndarray
    """Pinned, so that copies run beside the host's work."""
    device: int


class Stream:
    """A CUDA stream and the memory used on it. `resources` frees them all."""

    def __init__(self, cuda: Cuda, resources: ExitStack) -> None:
        self._cuda, self._resources, self._kinds = cuda, resources, cuda.api.cudaMemcpyKind
        self.handle = cuda("cudaStreamCreateWithFlags", cuda.api.cudaStreamNonBlocking)
        resources.callback(cuda, "cudaStreamDestroy", self.handle)

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = int(np.prod(shape)) * dtype.itemsize
        address = self._cuda("cudaHostAlloc", size, self._cuda.api.cudaHostAllocDefault)
        self._resources.callback(self._cuda, "cudaFreeHost", address)
        memory = (ctypes.c_byte * size).from_address(int(address))
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def device_memory(self, size: int) -> int:
        address = self._cuda("cudaMalloc", size)
        self._resources.callback(self._cuda, "cudaFree", address)
        return int(address)

    def upload(self, buffer: Buffer) -> None:
        self._copy(buffer.device, buffer.host.ctypes.data, buffer, self._kinds.cudaMemcpyHostToDevice)

    def download(self, buffer: Buffer) -> None:
        self._copy(buffer.host.ctypes.data, buffer.device, buffer, self._kinds.cudaMemcpyDeviceToHost)

    def copy_on_device(self, source: int, buffer: Buffer) -> None:
        self._copy(buffer.device, source, buffer, self._kinds.cudaMemcpyDeviceToDevice)

    def wait(self) -> None:
        self._cuda("cudaStreamSynchronize", self.handle)

    def _copy(self, to: int, source: int, buffer: Buffer, kind: object) -> None:
        self._cuda("cudaMemcpyAsync", to, source, buffer.host.nbytes, kind, self.handle)


class EngineOutputs(Mapping[str, np.ndarray]):
    """The last run's outputs. The detections come back with each frame, and the large others when read."""

    def __init__(self, stream: Stream, buffers: dict[str, Buffer]) -> None:
        self._stream, self._buffers = stream, buffers
        self._every_frame = [
            name for name, x in buffers.items() if name == DETECTIONS or x.host.nbytes <= _SMALL_BYTES
        ]
        self._on_host: set[str] = set()

    def enqueue_downloads(self) -> None:
        for name in self._every_frame:
            self._stream.download(self._buffers[name])

    def run_finished(self) -> None:
        self._on_host = set(self._every_frame)

    def close(self) -> None:
        # The arrays point into memory that is about to be freed.
        self._buffers = {}

    def __getitem__(self, name: str) -> np.ndarray:
        buffer = self._buffers[name]
        if name not in self._on_host:
            self._stream.download(buffer)
            self._stream.wait()
            self._on_host.add(name)
        return buffer.host

    def __contains__(self, name: object) -> bool:
        return name in self._buffers

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        return len(self._buffers)


class StagedFrames:
    """Frames that went up to the GPU ahead of their run, on a stream of their own."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._resources, self._closed = cuda, ExitStack(), False
        # One upload at a time; a run needs only the second lock, so it never waits for an upload.
        self._uploading, self._lists = threading.Lock(), threading.Lock()
        self._uploader: tuple[Stream, np.ndarray] | None = None
        self._waiting: list[tuple[np.ndarray, int]] = []
        self._free: list[int] = []

    def add(self, image: np.ndarray) -> None:
        with self._uploading:
            if self._closed:
                return
            stream, pinned = self._uploader or self._allocate(image)
            with self._lists:
                # The oldest may belong to a stream that was abandoned. If not, its run uploads it again.
                slot = self._free.pop() if self._free else self._waiting.pop(0)[1]
            pinned[...] = image
            try:
                stream.upload(Buffer(pinned, slot))
                stream.wait()
            except BaseException:
                self._give_back(slot)
                raise
            with self._lists:
                self._waiting.append((image, slot))

    @contextmanager
    def take(self, image: np.ndarray) -> Iterator[int | None]:
        """Where on the GPU this very array lies for the length of the block, or None if it was not staged."""
        with self._lists:
            place = next((i for i, (staged, _) in enumerate(self._waiting) if staged is image), None)
            slot = None if place is None else self._waiting.pop(place)[1]
        try:
            yield slot
        finally:
            if slot is not None:
                self._give_back(slot)

    def close(self) -> None:
        with self._uploading:
            self._closed, self._uploader, self._waiting = True, None, []
            self._resources.close()

    def _allocate(self, image: np.ndarray) -> tuple[Stream, np.ndarray]:
        stream = Stream(self._cuda, self._resources)
        self._free = [stream.device_memory(image.nbytes) for _ in range(_STAGED_FRAMES)]
        self._uploader = stream, stream.host_array(image.shape, image.dtype)
        return self._uploader

    def _give_back(self, slot: int) -> None:
        with self._lists:
            self._free.append(slot)
