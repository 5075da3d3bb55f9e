"""The maximum of each row of a large product, without holding it all, or without computing it all."""

from collections.abc import Callable

import numpy as np

from edgecal.exporters.graph.builder import Value

# Floats of a product that stay in a CPU's cache until their maximum is taken.
_CACHED_FLOATS = 1 << 20
# With fewer classes per channel, the bound costs about as much as the product that it spares.
_CLASSES_PER_CHANNEL = 4
# The bound keeps one direction for this many channels.
_CHANNELS_PER_DIRECTION = 6
# Far above the rounding of float32, in logits.
_MARGIN = 0.01


def row_maxima(rows: Value, product: Callable[[Value], Value], count: int, width: int) -> Value:
    """The maximum of each row of `product(rows)`, taken in pieces. It has `count` rows of `width` floats."""
    graph, pieces = rows.graph, min(-(-count * width // _CACHED_FLOATS), count)
    lengths = [len(piece) for piece in np.array_split(np.arange(count), pieces)]
    parts = rows.split(*lengths, axis=-2) if pieces > 1 else [rows]
    return graph.concat([product(part).max(-1) for part in parts], -1)


def best_logits(rows: Value, weights: np.ndarray, bias: np.ndarray, count: int, floor: float) -> Value:
    """The maximum of each row of `rows @ weights + bias` where above `floor`, and at most `floor` elsewhere.

    Most anchors show nothing, and at a large vocabulary a cheap upper bound proves it.
    """
    channels, classes = weights.shape
    if classes < _CLASSES_PER_CHANNEL * channels:
        return row_maxima(rows, lambda part: part.op("Gemm", weights, bias), count, classes)
    bound = _upper_bound(rows, weights, bias, count)
    # The first row is always taken, so that the product is never empty.
    unsure = (bound > floor).op("Or", np.arange(count) == 0).op("NonZero").reshape(-1)
    return bound.op("ScatterElements", unsure, rows.take(unsure).op("Gemm", weights, bias).max(-1))


def _upper_bound(rows: Value, weights: np.ndarray, bias: np.ndarray, count: int) -> Value:
    """Exact along the weights' main directions, and by the Cauchy-Schwarz inequality along the rest."""
    graph, (channels, classes) = rows.graph, weights.shape
    left, singular, right = np.linalg.svd(weights.astype(np.float64), full_matrices=False)
    # Sharing each singular value between the two factors makes the bound tighter.
    to_directions, to_classes = left * np.sqrt(singular), right * np.sqrt(singular)[:, None]
    kept = max(channels // _CHANNELS_PER_DIRECTION, 1)
    # So does measuring from the frame's mean, which goes into the bias.
    mean = graph.op("MatMul", np.full((1, count), 1 / count), rows)
    directions = rows.op("Gemm", to_directions, mean @ -to_directions)
    offsets = mean.op("Gemm", weights, bias + _MARGIN)
    rest = directions.slice(kept, channels, axis=1)
    rest_length = (rest * rest).sum(1, keepdims=True).op("Sqrt")
    # A column of ones adds the bias faster than Gemm does.
    summary = graph.concat([directions.slice(0, kept, axis=1), rest_length, np.ones((count, 1))], 1)
    narrow = graph.concat([to_classes[:kept], np.linalg.norm(to_classes[kept:], axis=0)[None], offsets])
    return row_maxima(summary, lambda part: part @ narrow, count, classes)
