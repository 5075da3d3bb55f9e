"""What holds for detectors in general, and so needs no answers. `benchmarks/review.py --general` fits it.

The numbers come from YOLOX-Nano and YOLO-World-S on COCO images. No figure of ours is measured on either.
"""

import numpy as np

from edgecal.runtime.calibration.tables import Curve, sigmoid
from edgecal.runtime.formats.run import Survivors

KNOTS = 4
# By feature: its first and last knot, and the logit offset at each of the evenly spaced knots.
_CONTEXT: dict[str, tuple[tuple[float, float], tuple[float, ...]]] = {
    "overlap": ((0.00, 0.69), (0.0, -0.07, -0.3, -0.9)),
    "cover": ((0.00, 0.88), (0.0, -0.36, -0.58, -0.57)),
    "class_rank": ((0.00, 1.95), (0.0, 0.08, 0.21, 0.33)),
    "rival_overlap": ((0.00, 0.54), (0.0, -0.13, -0.38, -0.52)),
    "class_best": ((-2.12, -0.07), (0.0, 0.04, 0.22, 0.04)),
    "overlap_mass": ((0.00, 0.91), (0.0, -0.23, -0.57, -0.92)),
    "class_mass": ((0.00, 3.83), (0.0, -0.13, 0.03, 0.75)),
    "enclosed_mass": ((0.00, 1.91), (0.0, 0.08, 0.02, 0.08)),
    "rival_mass": ((0.00, 1.46), (0.0, -0.15, -0.27, -0.29)),
    "frame_mass": ((0.82, 2.97), (0.0, -0.12, -0.03, -0.23)),
    "likeness": ((0.00, 0.72), (0.0, -0.01, 0.11, 0.15)),
    "size_in_class": ((-1.19, 0.97), (0.0, 0.09, 0.02, 0.04)),
    "size_in_frame": ((-1.44, 1.15), (0.0, 0.35, 0.63, 0.57)),
    "off_centre": ((0.04, 0.57), (0.0, 0.02, -0.06, -0.1)),
    "suppressed_mass": ((0.00, 2.19), (0.0, 0.3, 0.61, 1.06)),
    "suppressed_iou": ((0.00, 0.97), (0.0, 0.05, 0.07, -0.01)),
    "rival_gap": ((0.00, 0.02), (0.0, -0.11, -0.23, -0.37)),
}
# Logits for each unit of `class_statistics`.
CLASS_WEIGHTS = (0.09, -0.28, 0.05)
# Both detectors understate their boxes even so: logits to add, by the logit. Not every detector does.
USUAL_LIFT = Curve((-4.0, -2.0, 0.0, 1.5, 3.0), (0.71, 0.48, 0.58, 0.58, 1.65))

_COUNTED_SCORE = 0.01
# A class's ratios are drawn towards those of all boxes, as if it had this much of their mass besides.
_BORROWED_MASS = 2.5


def general_curve(feature: str, values: np.ndarray) -> Curve:
    """The feature's general curve. One that is not listed gets a flat curve across its `values`."""
    if feature in _CONTEXT:
        (low, high), offsets = _CONTEXT[feature]
    else:
        low, high = np.quantile(values, [0.02, 0.98]).tolist() if len(values) else (0.0, 0.0)
        high, offsets = max(high, low + 0.01), (0.0,) * KNOTS
    return Curve(tuple(np.linspace(low, high, KNOTS).round(4).tolist()), offsets)


def class_statistics(found: Survivors, classes: int) -> np.ndarray:
    """(classes, 3): how common each class is in the footage, and how high its weak and strong boxes score."""
    rows = found.logit > np.log(_COUNTED_SCORE)
    score = sigmoid(found.logit[rows].astype(float))
    first, second, fourth = (np.bincount(found.class_id[rows], score**power, classes) for power in (1, 2, 4))

    def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
        usual = (above.sum() + 1e-9) / (below.sum() + 1e-9)
        return np.log((above / usual + _BORROWED_MASS) / (below + _BORROWED_MASS))

    return np.column_stack([np.log1p(second), ratio(second, first), ratio(fourth, second)])
