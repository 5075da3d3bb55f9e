"""The fake GPU's arithmetic. With FAKE_GPU_PYTHON set it runs in that Python, as if on another device.

A test can then forbid ONNX Runtime to edgecal's own process.
"""

import os
import pickle
import subprocess
import sys
import weakref

import numpy as np

_DTYPES = {"float": "float32", "double": "float64"}


def open_kernels(model):
    python = os.environ.get("FAKE_GPU_PYTHON")
    return _InChild(python, model) if python else _InProcess(model)


class _InProcess:
    """`inputs` and `outputs` give each name's type and shape."""

    def __init__(self, model):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(model, options)
        self.inputs, self.outputs = (
            {x.name: (_DTYPES.get(x.type[7:-1], x.type[7:-1]), x.shape) for x in tensors}
            for tensors in (self._session.get_inputs(), self._session.get_outputs())
        )

    def run(self, feeds):
        return dict(zip(self.outputs, self._session.run(None, feeds), strict=True))


class _InChild:
    def __init__(self, python, model):
        # -I keeps the parent's PYTHONPATH, and so any module that forbids ONNX Runtime, from the child.
        self._child = subprocess.Popen(
            [python, "-I", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        weakref.finalize(self, self._child.communicate)
        self.inputs, self.outputs = self._ask(model)

    def run(self, feeds):
        return _arrays(self._ask(_plain(feeds)), self.outputs)

    def _ask(self, question):
        pickle.dump(question, self._child.stdin)
        self._child.stdin.flush()
        return pickle.load(self._child.stdout)


def _plain(arrays):
    """As bytes, since the two Pythons may have different NumPys."""
    return {name: array.tobytes() for name, array in arrays.items()}


def _arrays(plain, layout):
    return {name: np.frombuffer(plain[name], dtype).reshape(shape) for name, (dtype, shape) in layout.items()}


def _answer(value):
    pickle.dump(value, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    kernels = _InProcess(pickle.load(sys.stdin.buffer))
    _answer((kernels.inputs, kernels.outputs))
    while sys.stdin.buffer.peek(1):
        _answer(_plain(kernels.run(_arrays(pickle.load(sys.stdin.buffer), kernels.inputs))))
