"""A TensorRT engine, replayed as one CUDA graph per frame."""

import logging
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

import numpy as np

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.engine import nvidia
from edgecal.runtime.engine.description import REBUILD, EngineInfo, read_engine
from edgecal.runtime.engine.transfers import Buffer, EngineOutputs, StagedFrames, Stream
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import IMAGE

log = logging.getLogger("edgecal")


class TensorRTBackend:
    name = "tensorrt"

    def __init__(self, engine: PathLike, built: tuple[bytes, EngineInfo] | None = None) -> None:
        """`built` is the engine's plan and description, if they have not been written yet."""
        plan, info = built or read_engine(engine)
        self.spec, self._cuda, library = info.model, nvidia.Cuda(), nvidia.load_tensorrt()
        gpu = self._cuda.gpu()
        if gpu is None:
            raise EdgecalError(
                f"Running {engine} needs an NVIDIA GPU and its driver; none was found. "
                "Use the ONNX file, or see what 'edgecal doctor' says."
            )
        if mismatch := info.mismatch(nvidia.describe(library), gpu):
            raise EdgecalError(f"The engine {engine} was built for {mismatch}. {REBUILD}")
        self.capture_failure: str | None = None
        """Why frames are enqueued kernel by kernel, if they are."""
        self._logger = nvidia.logger_of(library)
        self._inputs: dict[str, Buffer] = {}
        self._changed: set[str] = set()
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
        self._changed.update(values)

    def stage(self, image: np.ndarray) -> None:
        # A frame that does not fit is left for `run` to refuse.
        if (image.shape, image.dtype) == self._image_layout:
            self._staged.add(image)

    def run(self, image: np.ndarray) -> Mapping[str, np.ndarray]:
        self._check(IMAGE, image)
        for name in self._changed:
            self._stream.upload(self._inputs[name])
        self._changed.clear()
        with self._staged.take(image) as staged:
            if staged is None:
                self._inputs[IMAGE].host[...] = image
                self._stream.upload(self._inputs[IMAGE])
            else:
                self._stream.copy_on_device(staged, self._inputs[IMAGE])
            self._launch()
            self._stream.wait()
        self._outputs.run_finished()
        return self._outputs

    def close(self) -> None:
        # The arrays point into memory that is about to be freed.
        self._inputs = {}
        self._release()

    def _load(self, library: ModuleType, plan: bytes, path: PathLike) -> None:
        self._stream = Stream(self._cuda, self._resources)
        self._logger.take_errors()
        # TensorRT frees each object with its last reference, and needs the context to go first.
        self._owned: list[Any] = []
        try:
            runtime = self._own(library.Runtime(self._logger), "start for", path)
        except (TypeError, RuntimeError) as error:  # The bindings' way of saying that it could not be made.
            raise EdgecalError(f"TensorRT cannot start here: {self._logger.take_errors()}.") from error
        engine = self._own(runtime.deserialize_cuda_engine(plan), "load", path)
        context = self._own(engine.create_execution_context(), "start", path)
        outputs: dict[str, Buffer] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = np.dtype(library.nptype(engine.get_tensor_dtype(name)))
            host = self._stream.host_array(tuple(engine.get_tensor_shape(name)), dtype)
            buffer = Buffer(host, self._stream.device_memory(host.nbytes))
            is_input = engine.get_tensor_mode(name) == library.TensorIOMode.INPUT
            (self._inputs if is_input else outputs)[name] = buffer
            if not context.set_tensor_address(name, buffer.device):
                raise EdgecalError(f"TensorRT refused the buffer for {name}: {self._logger.take_errors()}.")
        self._image_layout = self._inputs[IMAGE].host.shape, self._inputs[IMAGE].host.dtype
        self._outputs, self._staged = EngineOutputs(self._stream, outputs), StagedFrames(self._cuda)
        self._resources.callback(self._outputs.close)
        self._resources.callback(self._staged.close)

    def _own(self, made: Any, step: str, path: PathLike) -> Any:
        if made is None:
            raise EdgecalError(f"TensorRT could not {step} {path}: {self._logger.take_errors()}. {REBUILD}")
        self._owned.append(made)
        self._resources.callback(self._owned.pop)
        return made

    def _launch(self) -> None:
        if self._graph is not None:
            self._cuda("cudaGraphLaunch", self._graph, self._stream.handle)
            return
        # This also is the first frame's run, in which TensorRT makes calls that a capture does not allow.
        self._enqueue()
        if self.capture_failure is None:
            self._stream.wait()
            self._try_to_capture()

    def _enqueue(self) -> None:
        if not self._owned[-1].execute_async_v3(int(self._stream.handle)):
            raise EdgecalError(f"TensorRT could not run the engine: {self._logger.take_errors()}.")
        self._outputs.enqueue_downloads()

    def _try_to_capture(self) -> None:
        try:
            self._graph = self._capture()
        except EdgecalError as error:
            self.capture_failure = str(error)
            # CUDA keeps the error until it is read, and TensorRT would take it for its own next one.
            with suppress(nvidia.CudaError):
                self._cuda("cudaGetLastError")
            log.warning(
                "The engine cannot be captured as a CUDA graph, so it runs by plain enqueues, "
                "with the same results and more work for the CPU. The reason: %s",
                error,
            )

    def _capture(self) -> Any:
        cuda, stream = self._cuda, self._stream.handle
        # Only this thread is held to a capture's rules, so others may go on staging.
        cuda(
            "cudaStreamBeginCapture", stream, cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        )
        try:
            self._enqueue()
        except BaseException:
            # Ending a broken capture fails too, with a status that would hide the reason.
            with suppress(nvidia.CudaError):
                cuda("cudaGraphDestroy", cuda("cudaStreamEndCapture", stream))
            raise
        recording = cuda("cudaStreamEndCapture", stream)
        self._resources.callback(cuda, "cudaGraphDestroy", recording)
        graph = cuda("cudaGraphInstantiate", recording, 0)
        self._resources.callback(cuda, "cudaGraphExecDestroy", graph)
        return graph

    def _check(self, name: str, value: np.ndarray) -> None:
        host = self._inputs[name].host if name in self._inputs else None
        if host is None or (host.shape, host.dtype) != (value.shape, value.dtype):
            expected = "no such input" if host is None else f"{host.dtype} {host.shape}"
            raise EdgecalError(f"For {name} the engine expects {expected}; got {value.dtype} {value.shape}.")
