import os
import tarfile
from unittest import mock

import pytest
from hypothesis import settings

from tests.support import forking
from tests.support.commands import NEEDS_SHARED, SHARED, shared

# Tests run side by side and start ranks of their own. OpenMP's threads spin, and crawl once they outnumber the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests start hundreds of small processes, and compiling mlhpc would be most of each.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
forking.ENVIRONMENT.update(os.environ)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "if the shared data folder exists, fail each parity test that skips, and each test that misses its data"
    parser.addoption("--require-parity", action="store_true", help=text)


def fail_if_parity_was_skipped(report, config):
    if report.skipped and config.getoption("--require-parity") and SHARED.exists():
        reason = str(report.longrepr)
        if "parity" in report.nodeid or NEEDS_SHARED in reason:
            report.outcome, report.longrepr = "failed", f"--require-parity does not allow this skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_parity_was_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_parity_was_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Undo the variables that code under test has set. Some, such as oneDNN's, keep later commands from forking."""
    with mock.patch.dict(os.environ):
        return (yield)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    for archive in sorted(shared("real/results").glob("*.tar.xz")):
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(root)
    return root


@pytest.fixture(scope="session")
def published_results(published):
    """Scored once for all tests, which must leave them as they are."""
    from mlhpc.submission import score  # NumPy must not be imported before OMP_NUM_THREADS is set

    return score(published)
