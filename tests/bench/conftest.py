import pytest
from bench_runner import create_runner


@pytest.fixture
def bench(tmp_path):
    return create_runner(tmp_path / "report.json")
