"""The statistics of bench/scripts/cpu_peers.py."""

import pytest
from cpu_peers import MedianRange, summarize_rounds


def test_summary_is_the_median_and_range():
    assert summarize_rounds([30, 10, 11]) == MedianRange(11, 10, 30)
    assert summarize_rounds([40, 10, 30, 20]).format(1, "%") == "25.0% (10.0-40.0)"


def test_ratios_are_computed_per_round():
    # The ratios are 1, 4 and 3. The ratio of the medians would be 2.
    assert summarize_rounds([10, 20, 90], [10, 5, 30]) == MedianRange(3, 1, 4)


def test_unequal_round_counts_are_rejected():
    with pytest.raises(ValueError, match="shorter"):
        summarize_rounds([1, 2], [1])
