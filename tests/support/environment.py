"""Keeps the caller's environment variables from changing a test's result."""

import os
import re
import tempfile

# Settings of gallop, of the client libraries that the tests use, and of MPI and NCCL.
REMOVED_VARIABLES = re.compile(
    r"(GALLOP|HF|HUGGING_?FACE|TRANSFORMERS|TOKENIZERS|OPENAI|ANTHROPIC|OMPI|PMIX?|NCCL)_.*"
    r"|(?i:(https?|all|no)_proxy)"
)
# Settings of the tests themselves.
KEPT_VARIABLES = re.compile(r"GALLOP_(BUILD|SITES|TEST_.*)")
MAX_DOWNLOAD_TIMEOUT_S = 600

CALLER_ENVIRONMENT = dict(os.environ)
HUB_HOME = tempfile.TemporaryDirectory(prefix="gallop-hf-home-")


def isolate_environment():
    """Applies to this process and its children. HF_HOME has no stored token and no models."""
    for name in list(os.environ):
        if REMOVED_VARIABLES.fullmatch(name) and not KEPT_VARIABLES.fullmatch(name):
            del os.environ[name]
    os.environ["HF_HOME"] = HUB_HOME.name


def get_download_environment():
    """The caller's variables, for a real download. huggingface_hub overflows on a large timeout."""
    environment = dict(CALLER_ENVIRONMENT)
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        if environment.get(name):
            environment[name] = str(min(int(environment[name]), MAX_DOWNLOAD_TIMEOUT_S))
    return environment
