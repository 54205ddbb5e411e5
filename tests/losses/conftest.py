import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def _fill_uninitialised_memory():
    """Make `torch.empty` return NaN, to detect unwritten elements, and silence NumPy warnings in the interpreter."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public switch would import all of Inductor
    with np.errstate(all="ignore"):
        yield
    torch._C._set_deterministic_algorithms(False)
