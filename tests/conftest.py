import gc
import os

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# LightGBM ignores OMP_NUM_THREADS and asks joblib for the cores. Its threads wait by spinning,
# which costs many times its work when another test process holds a core.
os.environ.setdefault("LOKY_MAX_CPU_COUNT", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the imported modules, which live as long as the tests."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
