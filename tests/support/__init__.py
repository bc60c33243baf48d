"""What the tests of several parts share."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from pbench.cli.main import main

ROOT = Path(__file__).parent.parent.parent


def need(present, what):
    """Skip for want of `what`, except in CI, which must run everything."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@contextmanager
def working_in(folder):
    """Work in `folder` with no automatic index, for a fixture that outlives one test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PBENCH_AUTO_INDEX", "0")
        yield


def pbench(*arguments, expect=0, stdin=None):
    """Run the CLI in this process, and check its exit code."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], input=stdin, catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result
