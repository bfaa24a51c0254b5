import pytest
from harness import serve


@pytest.fixture(scope="module")
def server():
    """The demo target and draft, speculating in every round so that a step yields many tokens."""
    with serve("--speculate", "chain", "--threads", 1, "--max-seq-len", 1024) as running:
        yield running
