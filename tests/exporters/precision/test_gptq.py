import numpy as np
import pytest

from edgecal.exporters.precision.gptq import round_weights


@pytest.mark.parametrize("spread", [0, 0.3])
def test_rounding_with_moments_beats_plain_rounding_even_on_flat_frames(spread):
    random = np.random.default_rng(0)
    weights, bias = random.normal(size=(8, 64, 3, 3)), random.normal(size=8)
    rows = np.c_[5 + spread * random.normal(size=(128, 576)), np.ones(128)].astype(np.float32)

    def error(moments):
        rounded, step, new_bias = round_weights(weights, bias, moments)
        change = (rounded * step[:, None, None, None] - weights).reshape(8, -1)
        return np.abs(rows @ np.c_[change, new_bias - bias].T).mean()

    assert error(rows.T @ rows / 128) < error(None) / 2
