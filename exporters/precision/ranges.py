"""What INT8 learns from a user's images: each tensor's values, and each layer's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from scipy.linalg.blas import ssyrk

from edgecal.exporters.graph.editing import attribute, rebuild, runner
from edgecal.exporters.precision.layers import Layer
from edgecal.runtime.common.reports import with_progress

Feeds = Mapping[str, np.ndarray]

_VALUES_PER_FRAME = 2048
_PEAKS_PER_FRAME = 64
_SAMPLE_SIZE = _VALUES_PER_FRAME + 2 * _PEAKS_PER_FRAME
_WINDOWS_PER_FRAME = 128
# Past this many inputs per output, the second moments cost more than they gain.
_WIDEST_WINDOW = 2400
# The shares of the largest value at which a range may end.
_CLIPPINGS = np.linspace(0.15, 1, 35)


@dataclass(frozen=True)
class Scale:
    step: float
    zero: int
    dtype: type


@dataclass(frozen=True)
class Observed:
    samples: dict[str, np.ndarray]
    """By tensor: a row for each frame, of random values and then peaks."""
    sizes: dict[str, int]
    moments: dict[str, np.ndarray]
    """By layer: the second moments of its input windows, with a constant 1 last."""

    def values(self, tensors: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """These tensors' samples together, and how many values each stands for."""
        values = np.stack([self.samples[name] for name in tensors])
        counts = np.ones_like(values)
        for own, name in zip(counts, tensors, strict=True):
            own[:, :_VALUES_PER_FRAME] += self.sizes[name] / _VALUES_PER_FRAME
        return values.ravel(), counts.ravel()


def observe(
    body: onnx.ModelProto, tensors: Sequence[str], layers: Mapping[str, Layer], frames: Sequence[Feeds]
) -> Observed:
    """Run the body on `frames`. Memory does not grow with their number, but for the small samples."""
    wanted = list(dict.fromkeys([*tensors, *(layer.input for layer in layers.values())]))
    run, random = runner(rebuild(body, outputs=wanted)), np.random.default_rng(0)
    samples = {name: np.empty((len(frames), _SAMPLE_SIZE), np.float32) for name in tensors}
    moments = {
        name: np.zeros((width + 1, width + 1), np.float32, order="F")
        for name, layer in layers.items()
        if (width := np.prod(layer.shape[1:])) <= _WIDEST_WINDOW and attribute(layer.node, "group", 1) == 1
    }
    sizes = {}
    for number, feeds in enumerate(with_progress(frames, "Taking INT8's ranges", len(frames))):
        found = run(feeds)
        for name, sample in samples.items():
            sizes[name], sample[number] = found[name].size, _sample(found[name].ravel(), random)
        for name, total in moments.items():
            rows = _windows(found[layers[name].input], layers[name], random)
            # This adds to the upper triangle in place.
            ssyrk(1 / (len(rows) * len(frames)), rows.T, beta=1, c=total, overwrite_c=True)
        del found
    for total in moments.values():
        total += np.triu(total, 1).T
    return Observed(samples, sizes, moments)


def best_scale(values: np.ndarray, counts: np.ndarray, symmetric: bool, lowest: float = -np.inf) -> Scale:
    """The range with the least squared error from rounding and clipping together."""
    values = np.maximum(values, lowest)
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 1e-6)
    if symmetric:
        values, low, high = np.abs(values), 0.0, max(high, -low)
    ends = (_CLIPPINGS * high).astype(np.float32)
    large = values > ends[0]
    clipping_errors = np.maximum(values[large] - ends[:, None], 0) ** 2 @ counts[large]
    steps = (ends - low) / (127 if symmetric else 255)
    rounding_errors = steps**2 / 12 * counts.sum()
    step = float(steps[np.argmin(clipping_errors + rounding_errors)])
    if symmetric:
        return Scale(step, 0, np.int8)
    # The zero is rounded up, unless that would spend a step on less than a quarter of one.
    return Scale(step, min(int(np.ceil(-low / step - 0.25)), 255), np.uint8)


def _sample(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Random values and then peaks, since chance would miss the rare large ones that get clipped."""
    runs = values[: len(values) // _PEAKS_PER_FRAME * _PEAKS_PER_FRAME].reshape(_PEAKS_PER_FRAME, -1)
    drawn = values[random.integers(len(values), size=_VALUES_PER_FRAME)]
    return np.concatenate([drawn, runs.max(axis=1, initial=0), runs.min(axis=1, initial=0)])


def _windows(tensor: np.ndarray, layer: Layer, random: np.random.Generator) -> np.ndarray:
    """What the layer multiplies its weights by at some random places, with a 1 for the bias."""
    if layer.is_convolution:
        rows, columns = (
            random.integers(size, size=(_WINDOWS_PER_FRAME, 1)) + np.arange(side) - side // 2
            for size, side in zip(tensor.shape[2:], layer.shape[2:], strict=True)
        )
        rows, columns = rows[:, :, None], columns[:, None, :]
        height, width = tensor.shape[2:]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        planes = tensor[0].reshape(-1, height * width)
        picked = np.where(inside, planes.take(rows * width + columns, axis=1, mode="clip"), 0).swapaxes(0, 1)
    else:
        picked = tensor[random.integers(len(tensor), size=_WINDOWS_PER_FRAME)]
    return np.column_stack([picked.reshape(_WINDOWS_PER_FRAME, -1), np.ones(_WINDOWS_PER_FRAME, np.float32)])
