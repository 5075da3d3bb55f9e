"""A strict stand-in for CUDA and TensorRT. ONNX Runtime does the arithmetic; the rules are NVIDIA's.

Work happens only when its stream is synchronised, so reading too early gives stale bytes, as it would.
"""

import ctypes
import enum
import sys
import threading
import weakref
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from fake_kernels import open_kernels

_FAILURES = ("Unknown", "NoDevice", "InsufficientDriver", "StreamCaptureInvalidated")
Status = enum.Enum("Status", ["cudaSuccess", *(f"cudaError{name}" for name in _FAILURES)])
OK = Status.cudaSuccess
_COPIES = {"up": ("device", "pinned"), "down": ("pinned", "device"), "across": ("device", "device")}


class Failure(Exception):
    """Carries the status that a call returns."""


class FakeCuda:
    cudaError_t, cudaStreamNonBlocking, cudaHostAllocDefault = Status, 1, 0
    cudaMemcpyKind = SimpleNamespace(
        cudaMemcpyHostToDevice="up", cudaMemcpyDeviceToHost="down", cudaMemcpyDeviceToDevice="across"
    )
    cudaStreamCaptureMode = SimpleNamespace(cudaStreamCaptureModeThreadLocal=1)

    def __init__(self):
        self.name, self.multiprocessors, self.driver, self.start_status = b"Orin", 8, 12060, OK
        self.fail_at, self.last_error, self.capture = None, OK, None
        self.calls, self.copies = [], []
        self.live, self._handles = {}, iter(range(1, 10**6))

    def __getattr__(self, function):
        work = object.__getattribute__(self, f"_{function}")

        def call(*arguments):
            self.calls.append(function)
            if self.capture and self.capture.thread == threading.get_ident():
                assert function in ("cudaMemcpyAsync", "cudaStreamEndCapture"), f"{function} during capture"
            try:
                if len(self.calls) == self.fail_at:
                    self.capture = None if function == "cudaStreamEndCapture" else self.capture
                    raise Failure(Status.cudaErrorUnknown)
                return (OK, work(*arguments))
            except Failure as failure:
                self.last_error = OK if function == "cudaGetLastError" else failure.args[0]
                return (failure.args[0], None)

        return call

    def is_capturing(self, stream):
        return self.capture is not None and self.capture.stream == stream

    def submit(self, stream, job):
        (self.capture.jobs if self.is_capturing(stream) else self._get("stream", stream)).append(job)

    def memory(self, kind, address, size):
        assert len(self._get(kind, address)) == size, "wrong size of memory"
        return self._get(kind, address)

    def _new(self, kind, value):
        handle = ctypes.addressof(value) if kind == "pinned" else next(self._handles)
        self.live[handle] = (kind, value)
        return handle

    def _get(self, kind, handle):
        assert self.live[handle][0] == kind, f"not a {kind}"
        return self.live[handle][1]

    def _release(self, kind, handle):
        assert self.live.pop(handle)[0] == kind

    def _cudaDriverGetVersion(self):
        return self.driver

    def _cudaGetDeviceCount(self):
        if self.start_status != OK or not self.driver:
            raise Failure(self.start_status if self.driver else Status.cudaErrorInsufficientDriver)
        return 1

    def _cudaGetLastError(self):
        if self.last_error != OK:
            raise Failure(self.last_error)

    def _cudaGetDevice(self):
        return 0

    def _cudaGetDeviceProperties(self, device):
        name = self.name + b"\0\0"
        return SimpleNamespace(name=name, major=8, minor=7, multiProcessorCount=self.multiprocessors)

    def _cudaMemGetInfo(self):
        return 1 << 30

    def _cudaStreamCreateWithFlags(self, flags):
        return self._new("stream", [])

    def _cudaHostAlloc(self, size, flags):
        return self._new("pinned", (ctypes.c_ubyte * size)())

    def _cudaMalloc(self, size):
        memory = (ctypes.c_ubyte * size)()
        ctypes.memset(memory, 0xFF, size)
        return self._new("device", memory)

    def _cudaMemcpyAsync(self, to, source, size, direction, stream):
        to_kind, source_kind = _COPIES[direction]

        def copy():
            self.copies.append((direction, size))
            ctypes.memmove(self.memory(to_kind, to, size), self.memory(source_kind, source, size), size)

        self.submit(stream, copy)

    def _cudaStreamSynchronize(self, stream):
        assert not self.is_capturing(stream)
        queue = self._get("stream", stream)
        while queue:
            queue.pop(0)()

    def _cudaStreamBeginCapture(self, stream, mode):
        self.capture = SimpleNamespace(stream=stream, thread=threading.get_ident(), jobs=[], valid=True)

    def _cudaStreamEndCapture(self, stream):
        capture, self.capture = self.capture, None
        if not capture.valid:
            raise Failure(Status.cudaErrorStreamCaptureInvalidated)
        return self._new("graph", capture.jobs)

    def _cudaGraphInstantiate(self, graph, flags):
        return self._new("executable", self._get("graph", graph))

    def _cudaGraphLaunch(self, executable, stream):
        for job in self._get("executable", executable):
            self.submit(stream, job)

    def _cudaStreamDestroy(self, handle):
        self._release("stream", handle)

    def _cudaFreeHost(self, handle):
        self._release("pinned", handle)

    def _cudaFree(self, handle):
        self._release("device", handle)

    def _cudaGraphDestroy(self, handle):
        self._release("graph", handle)

    def _cudaGraphExecDestroy(self, handle):
        self._release("executable", handle)


class FakeTensorRT:
    """Its engines are ONNX files. `spoil` changes what an engine computes, and sees each run."""

    __name__, __version__ = "tensorrt", "10.3.0"
    __spec__ = ModuleSpec("tensorrt", None)
    TensorIOMode = SimpleNamespace(INPUT="in")
    MemoryPoolType, BuilderFlag = SimpleNamespace(WORKSPACE="workspace"), SimpleNamespace(TF32="tf32")
    NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
    nptype = staticmethod(np.dtype)

    class ILogger:
        Severity = SimpleNamespace(ERROR=1, INTERNAL_ERROR=0)

    def __init__(self, cuda):
        self.cuda, self.freed, self.spoil = cuda, [], lambda outputs: None
        self.can_capture, self.logger, self.cached_builds = True, None, 0

    def tracked(self, thing, name):
        weakref.finalize(thing, self.freed.append, name)
        return thing

    def Runtime(self, logger):
        self.logger = logger
        return self.tracked(_Runtime(self), "runtime")

    def Builder(self, logger):
        return _Builder(self)

    def OnnxParser(self, network, logger):
        def parse(model):
            network.model, inputs = model, list(open_kernels(model).inputs)
            network.num_inputs = len(inputs)
            network.get_input = lambda index: SimpleNamespace(name=inputs[index])
            return True

        return SimpleNamespace(parse=parse)


class _Builder:
    def __init__(self, library):
        self.library = library

    def create_network(self, flags):
        assert flags == 2, "not strongly typed"
        return SimpleNamespace()

    def create_builder_config(self):
        config = SimpleNamespace(flags={"tf32"}, cache=None, set_memory_pool_limit=lambda pool, size: None)
        config.clear_flag = config.flags.remove
        config.create_timing_cache = lambda stored: SimpleNamespace(
            stored=stored, serialize=lambda: b"ftrt\0"
        )

        def set_timing_cache(cache, ignore_mismatch):
            config.cache = cache
            return cache.stored in (b"", b"ftrt\0")

        config.set_timing_cache = set_timing_cache
        return config

    def build_serialized_network(self, network, config):
        assert not config.flags
        self.library.cached_builds += bool(config.cache and config.cache.stored)
        return network.model


class _Runtime:
    def __init__(self, library):
        self.library = library

    def deserialize_cuda_engine(self, plan):
        return self.library.tracked(_Engine(self.library, plan), "engine") if plan[:1] == b"\x08" else None


class _Engine:
    def __init__(self, library, plan):
        kernels = open_kernels(plan)
        self.library, self.kernels, tensors = library, kernels, kernels.inputs | kernels.outputs
        self.num_io_tensors, self.get_tensor_name = len(tensors), list(tensors).__getitem__
        self.get_tensor_dtype = lambda name: tensors[name][0]
        self.get_tensor_shape = lambda name: tensors[name][1]
        self.get_tensor_mode = lambda name: "in" if name in kernels.inputs else "out"

    def create_execution_context(self):
        return self.library.tracked(_Context(self.library, self.kernels), "context")


class _Context:
    def __init__(self, library, kernels):
        self.library, self.kernels, self.addresses, self.warm = library, kernels, {}, False

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        library, kernels, cuda = self.library, self.kernels, self.library.cuda
        assert self.warm or not cuda.is_capturing(stream), "captured before the first run"
        self.warm = True
        if cuda.is_capturing(stream) and not library.can_capture:
            cuda.capture.valid = False
            library.logger.log(1, "Layer 7 synchronises with the host")
            return False
        if cuda.last_error == Status.cudaErrorStreamCaptureInvalidated:
            library.logger.log(1, "An earlier CUDA error was never read")
            return False
        addresses = dict(self.addresses)  # A capture fixes them.

        def view(name):
            dtype, shape = (kernels.inputs | kernels.outputs)[name]
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            return np.frombuffer(cuda.memory("device", addresses[name], size), dtype).reshape(shape)

        def compute():
            outputs = kernels.run({name: view(name) for name in kernels.inputs})
            library.spoil(outputs)
            for name, value in outputs.items():
                view(name)[...] = value

        cuda.submit(stream, compute)
        return True


def install(folder):
    """Write modules into `folder`, so that a process with it on its path imports these as NVIDIA's."""
    here = str(Path(__file__).parent)
    for module, made in (("tensorrt", "shared()"), ("cuda/bindings/runtime", "shared().cuda")):
        path = Path(folder, f"{module}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = ["import sys", f"sys.path.append({here!r})", "from fake_gpu import shared"]
        path.write_text("\n".join([*lines, f"sys.modules[__name__] = {made}\n"]))
    for package in ("cuda", "cuda/bindings"):
        Path(folder, package, "__init__.py").touch()


@cache
def shared():
    return FakeTensorRT(FakeCuda())


if __name__ == "__main__":
    install(sys.argv[1])
