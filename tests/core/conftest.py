"""Fixtures for the tests of the core."""

from __future__ import annotations

import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module")
def one_blas_thread():
    """Small matrix products are faster on one thread, which is how the engines run them."""
    with threadpool_limits(1):
        yield
