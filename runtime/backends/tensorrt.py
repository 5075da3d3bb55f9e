"""A TensorRT engine, replayed as one CUDA graph per frame."""

import ctypes
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.engine import nvidia
from edgecal.runtime.engine.description import REBUILD, read_engine
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import COUNT, DETECTIONS, IMAGE, SETTLED

_EVERY_FRAME = (DETECTIONS, COUNT, SETTLED)


@dataclass(frozen=True)
class _Buffer:
    host: np.ndarray
    """Pinned."""
    device: int


class TensorRTBackend(Mapping[str, np.ndarray]):
    """It is also the last run's outputs: the detections come with the frame, the others when read."""

    name = "tensorrt"

    def __init__(self, engine: PathLike) -> None:
        plan, info = read_engine(engine)
        self.spec, self._cuda, library = info.model, nvidia.Cuda(), nvidia.load_tensorrt()
        gpu = self._cuda.gpu()
        if gpu is None:
            raise EdgecalError(
                f"Running {engine} needs an NVIDIA GPU and its driver; none was found. Use the ONNX file."
            )
        for built, here in ((info.tensorrt, nvidia.describe(library)), (info.gpu or gpu, gpu)):
            if built != here:
                raise EdgecalError(
                    f"The engine {engine} was built for {built}, but this is {here}. {REBUILD}"
                )
        self._logger = nvidia.logger_of(library)
        self._inputs: dict[str, _Buffer] = {}
        self._outputs: dict[str, _Buffer] = {}
        self._fetched: set[str] = set()
        self._graph: Any = None
        # Whatever is acquired is released in reverse: on close, on a failure here, or on garbage collection.
        self._resources = ExitStack()
        self._release = weakref.finalize(self, self._resources.close)
        self._release.atexit = False
        try:
            self._load(library, plan, engine)
        except BaseException:
            with suppress(nvidia.CudaError):
                self.close()
            raise

    def set_inputs(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            self._check(name, value)
        for name, value in values.items():
            self._inputs[name].host[...] = value
            self._upload(name)
        self._cuda("cudaStreamSynchronize", self._stream)

    def run(self, image: np.ndarray) -> Mapping[str, np.ndarray]:
        self._check(IMAGE, image)
        self._inputs[IMAGE].host[...] = image
        if self._graph is None:
            self._graph = self._capture()
        self._cuda("cudaGraphLaunch", self._graph, self._stream)
        self._cuda("cudaStreamSynchronize", self._stream)
        self._fetched = set(_EVERY_FRAME)
        return self

    def close(self) -> None:
        # The arrays point into memory that is about to be freed.
        self._inputs, self._outputs = {}, {}
        self._release()

    def __getitem__(self, name: str) -> np.ndarray:
        buffer = self._outputs[name]
        if name not in self._fetched:
            self._download(name)
            self._cuda("cudaStreamSynchronize", self._stream)
            self._fetched.add(name)
        return buffer.host

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    __hash__ = object.__hash__

    def _load(self, library: Any, plan: bytes, path: PathLike) -> None:
        cuda, defer = self._cuda, self._resources.callback
        self._stream = cuda("cudaStreamCreateWithFlags", cuda.api.cudaStreamNonBlocking)
        defer(cuda, "cudaStreamDestroy", self._stream)
        # TensorRT frees each object with its last reference, and needs the context to go first.
        self._owned = owned = [library.Runtime(self._logger)]
        defer(owned.pop)
        for step, make in (("load", lambda x: x.deserialize_cuda_engine(plan)), ("start", _context_of)):
            if (made := make(owned[-1])) is None:
                raise EdgecalError(
                    f"TensorRT could not {step} {path}: {self._logger.take_errors()}. {REBUILD}"
                )
            owned.append(made)
            defer(owned.pop)
        _, engine, context = owned
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = np.dtype(library.nptype(engine.get_tensor_dtype(name)))
            shape = tuple(engine.get_tensor_shape(name))
            size = int(np.prod(shape)) * dtype.itemsize
            host = cuda("cudaHostAlloc", size, cuda.api.cudaHostAllocDefault)
            defer(cuda, "cudaFreeHost", host)
            device = cuda("cudaMalloc", size)
            defer(cuda, "cudaFree", device)
            array = np.frombuffer((ctypes.c_byte * size).from_address(int(host)), dtype).reshape(shape)
            is_input = engine.get_tensor_mode(name) == library.TensorIOMode.INPUT
            (self._inputs if is_input else self._outputs)[name] = _Buffer(array, int(device))
            if not context.set_tensor_address(name, int(device)):
                raise EdgecalError(f"TensorRT refused the buffer for {name}: {self._logger.take_errors()}.")

    def _capture(self) -> Any:
        cuda = self._cuda
        # TensorRT finishes its set-up in the first run, with calls that a capture does not allow.
        self._enqueue()
        cuda("cudaStreamSynchronize", self._stream)
        cuda(
            "cudaStreamBeginCapture",
            self._stream,
            cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal,
        )
        try:
            self._enqueue()
        finally:
            recording = cuda("cudaStreamEndCapture", self._stream)
            self._resources.callback(cuda, "cudaGraphDestroy", recording)
        graph = cuda("cudaGraphInstantiate", recording, 0)
        self._resources.callback(cuda, "cudaGraphExecDestroy", graph)
        return graph

    def _enqueue(self) -> None:
        self._upload(IMAGE)
        if not self._owned[-1].execute_async_v3(int(self._stream)):
            raise EdgecalError(f"TensorRT could not run the engine: {self._logger.take_errors()}.")
        for name in _EVERY_FRAME:
            self._download(name)

    def _upload(self, name: str) -> None:
        buffer, kind = self._inputs[name], self._cuda.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._cuda(
            "cudaMemcpyAsync", buffer.device, buffer.host.ctypes.data, buffer.host.nbytes, kind, self._stream
        )

    def _download(self, name: str) -> None:
        buffer, kind = self._outputs[name], self._cuda.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._cuda(
            "cudaMemcpyAsync", buffer.host.ctypes.data, buffer.device, buffer.host.nbytes, kind, self._stream
        )

    def _check(self, name: str, value: np.ndarray) -> None:
        host = self._inputs[name].host if name in self._inputs else None
        if host is None or (host.shape, host.dtype) != (value.shape, value.dtype):
            expected = "no such input" if host is None else f"{host.dtype} {host.shape}"
            raise EdgecalError(f"For {name} the engine expects {expected}; got {value.dtype} {value.shape}.")


def _context_of(engine: Any) -> Any:
    return engine.create_execution_context()
