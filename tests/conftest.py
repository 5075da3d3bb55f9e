import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

SHARED = Path(os.environ.get("EDGECAL_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def missing(reason):
    """Skip for want of something optional; CI must have it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    if not (SHARED / "data").is_dir():
        missing(f"the test data is not in {SHARED}; set EDGECAL_SHARED")
    return SHARED / "data"
