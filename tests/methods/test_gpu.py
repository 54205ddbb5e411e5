"""CUDA graph capture of a method's second phase."""

import pytest

from tests.methods.test_staged import STAGED
from tests.support.gpu import SMALL, assert_graph_matches_eager, fallback_reasons  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", STAGED)
def test_graph_replay_matches_eager_across_phase_change(method):
    settings = SMALL | {"source_phase": 0.1}
    assert_graph_matches_eager(method, 6, **settings)
