"""Made-up frames for checks and timings, so that no file needs to hold a user's images."""

import cv2
import numpy as np


def pattern_frames(height: int, width: int, count: int = 1) -> list[np.ndarray]:
    """The same BGR frames on every call: shaded discs, bars and figures, in which detectors find things."""
    random = np.random.default_rng(0)
    frames = []
    for _ in range(count):
        wash = random.integers(0, 256, (5, 5, 3), np.uint8)
        frame = cv2.resize(wash, (width, height), interpolation=cv2.INTER_CUBIC)
        for shape in range(24):
            x, y = int(random.integers(width)), int(random.integers(height))
            reach = max(int(min(height, width) * random.uniform(0.03, 0.16)), 2)
            colour, rim = random.integers(0, 256, (2, 3)).tolist()
            if shape % 3:
                cv2.circle(frame, (x, y), reach, colour, -1, cv2.LINE_AA)
                cv2.circle(frame, (x, y), reach, rim, max(reach // 8, 1), cv2.LINE_AA)
                cv2.line(frame, (x, y), (x + reach // 2, y - reach // 2), rim, max(reach // 12, 1))
            else:
                cv2.rectangle(frame, (x - reach, y - reach // 2), (x + reach, y + reach), colour, -1)
        frames.append(frame)
    return frames
