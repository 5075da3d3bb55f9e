"""What INT8 learns from a user's images: each tensor's values, and each convolution's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from edgecal.exporters.graph.editing import Index, attribute, rebuild, runner
from edgecal.runtime.formats.spec import IMAGE

_VALUES_PER_FRAME = 4096
_TOP_PER_FRAME = 64
_WINDOWS_PER_FRAME = 128
# Past this many inputs per output, the second moments cost more than they gain.
_WIDEST_WINDOW = 2400


@dataclass(frozen=True)
class Scale:
    step: float
    zero: int
    dtype: type


@dataclass(frozen=True)
class Observed:
    values: dict[str, tuple[np.ndarray, np.ndarray]]
    """By tensor: a sample of its values, and how many values each stands for."""
    moments: dict[str, np.ndarray]
    """By a convolution's output: the second moments of its input windows, with a constant 1 last."""


def observe(
    body: onnx.ModelProto,
    tensors: Sequence[str],
    convolutions: Sequence[onnx.NodeProto],
    frames: Sequence[np.ndarray],
) -> Observed:
    index, run = Index(body), runner(rebuild(body, outputs=tensors))
    random = np.random.default_rng(0)
    samples: dict[str, list[np.ndarray]] = {name: [] for name in tensors}
    moments: dict[str, np.ndarray] = {}
    for frame in frames:
        found = run({IMAGE: frame})
        for name, tensor in found.items():
            flat = tensor.ravel()
            # A random sample would miss the rare large values, which are the ones that get clipped.
            peaks = flat[: len(flat) // _TOP_PER_FRAME * _TOP_PER_FRAME].reshape(_TOP_PER_FRAME, -1)
            extremes = [peaks.max(axis=1, initial=0), peaks.min(axis=1, initial=0)]
            samples[name].append(
                np.concatenate([flat[random.integers(len(flat), size=_VALUES_PER_FRAME)], *extremes])
            )
        for node in convolutions:
            shape = tuple(index.constants[node.input[1]].dims)
            if attribute(node, "group", 1) == 1 and np.prod(shape[1:]) <= _WIDEST_WINDOW:
                rows = _windows(found[node.input[0]][0], shape[2:], random)
                rows /= np.sqrt(len(rows) * len(frames))
                product = rows.T @ rows
                moments[node.output[0]] = np.add(product, moments.get(node.output[0], 0), out=product)
    counts = np.r_[np.ones(_VALUES_PER_FRAME), np.zeros(2 * _TOP_PER_FRAME)]
    values = {
        name: (np.concatenate(parts), np.tile(1 + counts * found[name].size / _VALUES_PER_FRAME, len(parts)))
        for name, parts in samples.items()
    }
    return Observed(values, moments)


def best_scale(values: np.ndarray, counts: np.ndarray, symmetric: bool, lowest: float = -np.inf) -> Scale:
    """The range with the least squared error from rounding and clipping together."""
    values = np.maximum(values, lowest)
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 1e-6)
    shares = np.linspace(0.15, 1, 35)
    if symmetric:
        values, low, high = np.abs(values), 0.0, max(high, -low)
    tail = values > shares[0] * high
    excess = np.maximum(values[tail] - (shares * high)[:, None], 0)
    steps = (shares * high - low) / (127 if symmetric else 255)
    step = float(np.float32(steps[np.argmin(excess**2 @ counts[tail] + steps**2 / 12 * counts.sum())]))
    return (
        Scale(step, 0, np.int8)
        if symmetric
        else Scale(step, min(int(np.ceil(-low / step - 0.25)), 255), np.uint8)
    )


def round_weights(
    weights: np.ndarray, bias: np.ndarray, moments: np.ndarray | None
) -> tuple[np.ndarray, ...]:
    """int8 weights, their step per output channel, and the bias.

    Given the inputs' moments, weights are rounded one input at a time, and those not yet rounded,
    and last the bias, absorb each rounding's effect on the output.
    """
    rows = np.column_stack([weights.reshape(len(weights), -1), bias]).astype(float)
    step = np.maximum(np.abs(rows[:, :-1]).max(axis=1), 1e-8).astype(np.float32) / np.float32(127)
    rest = (rows / step[:, None]).T.copy()
    if moments is not None:
        # The damping keeps the inverse sound where the frames were few or flat.
        damping = np.r_[np.full(len(moments) - 1, 0.01 * np.diag(moments)[:-1].mean() + 1e-9), 1e-3]
        factor = np.linalg.cholesky(np.linalg.inv(moments.astype(float) + np.diag(damping)))
        errors = np.zeros_like(rest)
        for place in range(len(rest)):
            rest[place] -= factor[place, :place] @ errors[:place]
            errors[place] = (rest[place] - np.clip(np.round(rest[place]), -127, 127)) / factor[place, place]
    rounded = np.clip(np.round(rest[:-1].T), -127, 127).astype(np.int8).reshape(weights.shape)
    return rounded, step, (rest[-1] * step).astype(np.float32)


def _windows(tensor: np.ndarray, kernel: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    tensor = np.pad(tensor, [(0, 0), *((side // 2, side // 2) for side in kernel)])
    views = np.lib.stride_tricks.sliding_window_view(tensor, kernel, axis=(1, 2))
    rows, columns = (random.integers(side, size=_WINDOWS_PER_FRAME) for side in views.shape[1:3])
    picked = views[:, rows, columns].swapaxes(0, 1).reshape(_WINDOWS_PER_FRAME, -1)
    return np.column_stack([picked, np.ones(_WINDOWS_PER_FRAME, np.float32)])
