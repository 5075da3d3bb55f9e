"""Frames with more than 8 bits. Cameras store 10, 12 or 14 in 16, and nothing in the array says which."""

import numpy as np

from edgecal.runtime.errors import UnreadableImage

_DEPTHS = (8, 10, 12, 14, 16)
# Every this many rows and columns are enough to see how the values are laid out.
_STEP = 7
# A few stuck pixels must not decide the depth of all others.
_SHARE_WITHIN = 0.9999


def to_eight_bits(pixels: np.ndarray, what: str) -> np.ndarray:
    """Scaled by the lowest usual depth that holds the values, so a very dark frame comes out brighter."""
    lowest, highest = pixels.min(), pixels.max()
    if pixels.dtype.kind not in "iu" or lowest < 0 or highest >= 2**16:
        raise UnreadableImage(
            f"Expected whole numbers from 0 to 65,535 at most, but {what} holds {pixels.dtype} from "
            f"{lowest:g} to {highest:g}. Scale it to 0 to 255, and pass it as uint8."
        )
    return np.minimum(pixels >> (_depth(pixels[::_STEP, ::_STEP]) - 8), 255).astype(np.uint8)


def _depth(sample: np.ndarray) -> int:
    high_byte, low_byte = sample >> 8, sample & 255
    # Eight bits that were widened to 16 show it in their low byte, however dark they are.
    if high_byte.any() and (not low_byte.any() or (low_byte == high_byte).all()):
        return 16
    peak = np.quantile(sample, _SHARE_WITHIN, method="higher")
    return next(depth for depth in _DEPTHS if peak < 2**depth)
