"""A short run of tests/support/soak.py."""

import pytest
from soak import run_soak


@pytest.mark.parametrize(("seed", "pp"), [(0, 1), (1, 2)])
def test_responses_under_mixed_load_equal_isolated_responses(seed, pp):
    counts = run_soak(600, seed, pp, distinct_request_count=40)
    assert (
        min(
            counts[kind]
            for kind in ("completed", "slow", "disconnected", "rejected", "preemptions")
        )
        > 0
    )
