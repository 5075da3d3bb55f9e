"""A strict stand-in for CUDA and TensorRT. ONNX Runtime does the arithmetic; the rules are NVIDIA's.

Work happens only when a stream is synchronised, so reading too early gives stale bytes, as it would.
"""

import ctypes
import enum
import weakref
from types import SimpleNamespace

import numpy as np
import onnxruntime

Status = enum.Enum("Status", ["cudaSuccess", "cudaErrorUnknown"])
OK = Status.cudaSuccess
DTYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int32)": np.int32}


class FakeCuda:
    cudaError_t, cudaStreamNonBlocking, cudaHostAllocDefault = Status, 1, 0
    cudaMemcpyKind = SimpleNamespace(cudaMemcpyHostToDevice="up", cudaMemcpyDeviceToHost="down")
    cudaStreamCaptureMode = SimpleNamespace(cudaStreamCaptureModeThreadLocal=1)

    def __init__(self):
        self.name, self.devices, self.fail_at = b"Orin", 1, None
        self.calls, self.copies, self.queue, self.recording = [], [], [], None
        self.live, self._handles = {}, iter(range(1, 10**6))

    def __getattr__(self, function):
        work = object.__getattribute__(self, f"_{function}")

        def call(*arguments):
            self.calls.append(function)
            allowed = ("cudaMemcpyAsync", "cudaStreamEndCapture")
            assert self.recording is None or function in allowed, f"{function} during capture"
            if len(self.calls) == self.fail_at:
                self.recording = None if function == "cudaStreamEndCapture" else self.recording
                return (Status.cudaErrorUnknown, None)
            return (OK, work(*arguments))

        return call

    def submit(self, stream, job):
        assert self.live[stream][0] == "stream"
        (self.queue if self.recording is None else self.recording).append(job)

    def memory(self, kind, address, size):
        assert self.live[address][0] == kind and len(self.live[address][1]) == size, (
            "wrong kind or size of memory"
        )
        return self.live[address][1]

    def _new(self, kind, value=None):
        handle = ctypes.addressof(value) if kind == "pinned" else next(self._handles)
        self.live[handle] = (kind, value)
        return handle

    def _release(self, kind, handle):
        assert self.live.pop(handle)[0] == kind

    def _cudaGetDeviceCount(self):
        return self.devices

    def _cudaGetDevice(self):
        return 0

    def _cudaGetDeviceProperties(self, device):
        return SimpleNamespace(name=self.name + b"\0\0", major=8, minor=7)

    def _cudaStreamCreateWithFlags(self, flags):
        return self._new("stream")

    def _cudaHostAlloc(self, size, flags):
        return self._new("pinned", (ctypes.c_ubyte * size)())

    def _cudaMalloc(self, size):
        return self._new("device", (ctypes.c_ubyte * size)(*[0xFF] * min(size, 64)))

    def _cudaMemcpyAsync(self, to, source, size, direction, stream):
        kinds = ("device", "pinned") if direction == "up" else ("pinned", "device")

        def copy():
            self.copies.append((direction, size))
            ctypes.memmove(self.memory(kinds[0], to, size), self.memory(kinds[1], source, size), size)

        self.submit(stream, copy)

    def _cudaStreamSynchronize(self, stream):
        while self.queue:
            self.queue.pop(0)()

    def _cudaStreamBeginCapture(self, stream, mode):
        self.recording = []

    def _cudaStreamEndCapture(self, stream):
        jobs, self.recording = self.recording, None
        return self._new("graph", jobs)

    def _cudaGraphInstantiate(self, graph, flags):
        return self._new("executable", self.live[graph][1])

    def _cudaGraphLaunch(self, executable, stream):
        assert self.live[executable][0] == "executable"
        for job in self.live[executable][1]:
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
    """Its engines are ONNX files. `spoil` changes what the engine computes."""

    __name__, __version__ = "tensorrt", "10.3.0"
    TensorIOMode = SimpleNamespace(INPUT="in")
    nptype = staticmethod(DTYPES.get)

    class ILogger:
        Severity = SimpleNamespace(ERROR=1, INTERNAL_ERROR=0)

    def __init__(self, cuda):
        self.cuda, self.freed, self.spoil = cuda, [], lambda outputs: None

    def tracked(self, thing, name):
        weakref.finalize(thing, self.freed.append, name)
        return thing

    def Runtime(self, logger):
        return self.tracked(_Runtime(self), "runtime")


class _Runtime:
    def __init__(self, library):
        self.library = library

    def deserialize_cuda_engine(self, plan):
        return self.library.tracked(_Engine(self.library, plan), "engine") if plan[:1] == b"\x08" else None


class _Engine:
    def __init__(self, library, plan):
        self.library, self.session = library, onnxruntime.InferenceSession(plan)
        tensors = {x.name: x for x in (*self.session.get_inputs(), *self.session.get_outputs())}
        inputs = [x.name for x in self.session.get_inputs()]
        self.num_io_tensors, self.get_tensor_name = len(tensors), list(tensors).__getitem__
        self.get_tensor_dtype = lambda name: tensors[name].type
        self.get_tensor_shape = lambda name: tensors[name].shape
        self.get_tensor_mode = lambda name: "in" if name in inputs else "out"

    def create_execution_context(self):
        return self.library.tracked(_Context(self.library, self.session), "context")


class _Context:
    def __init__(self, library, session):
        self.library, self.session, self.addresses, self.warm = library, session, {}, False

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        library, session = self.library, self.session
        assert self.warm or library.cuda.recording is None, "captured before the first run"
        self.warm = True

        def view(tensor, addresses=dict(self.addresses)):  # noqa: B006 (a capture fixes the addresses)
            size = int(np.prod(tensor.shape)) * np.dtype(DTYPES[tensor.type]).itemsize
            memory = library.cuda.memory("device", addresses[tensor.name], size)
            return np.frombuffer(memory, DTYPES[tensor.type]).reshape(tensor.shape)

        def compute():
            values = session.run(None, {x.name: view(x) for x in session.get_inputs()})
            outputs = {x.name: value for x, value in zip(session.get_outputs(), values, strict=True)}
            library.spoil(outputs)
            for tensor in session.get_outputs():
                view(tensor)[...] = outputs[tensor.name]

        library.cuda.submit(stream, compute)
        return True
