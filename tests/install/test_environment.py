"""The tests depend on neither the caller's variables nor the latest releases of packages."""

import os
import subprocess
import sys
from importlib import metadata

from harness import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CALLER_VARIABLES = {
    "GALLOP_API_KEY": "secret",
    "HF_TOKEN": "secret",
    "HF_HUB_ETAG_TIMEOUT": "1500000000",
    "OPENAI_API_KEY": "secret",
    "http_proxy": "unused",
    "HTTPS_PROXY": "unused",
}


def read_requirements(path):
    lines = [line for line in path.read_text().splitlines() if not line.startswith(("#", "-c "))]
    return [Requirement(line) for line in lines]


def is_active(requirement):
    return not requirement.marker or requirement.marker.evaluate({"extra": ""})


def test_no_caller_variable_is_visible():
    assert not CALLER_VARIABLES.keys() & os.environ.keys()


def test_pytest_removes_the_caller_variables():
    command = [sys.executable, "-m", "pytest", f"{__file__}::test_no_caller_variable_is_visible"]
    subprocess.run(command, env=os.environ | CALLER_VARIABLES, cwd=ROOT, check=True)


def test_every_requirement_and_dependency_is_locked():
    constraints = filter(is_active, read_requirements(ROOT / "tests" / "constraints.txt"))
    locked = {canonicalize_name(item.name): item.specifier for item in constraints}
    for path in (ROOT / "tests").glob("requirements*.txt"):
        assert path.read_text().startswith("-c constraints.txt\n")
        for item in read_requirements(path):
            assert locked[canonicalize_name(item.name)] == item.specifier
    pending, visited = read_requirements(ROOT / "tests" / "requirements.txt"), set()
    while pending:
        name = canonicalize_name(pending.pop().name)
        if name not in visited:
            visited.add(name)
            assert metadata.version(name) in locked[name], name
            pending += filter(is_active, map(Requirement, metadata.requires(name) or []))
