import ctypes
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from cluster import Cluster
from harness import ROOT, Box, need, need_root

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Under nohup or a shell's &, these are ignored, and every launcher would inherit that.
for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(signum) == signal.SIG_IGN:
        signal.signal(signum, lambda *_: None)


def set_subreaper(on):
    assert ctypes.CDLL(None).prctl(36, int(on), 0, 0, 0) == 0


@pytest.fixture
def box(tmp_path, request):
    box = Box(tmp_path / 'it\'s a "job"')
    # A testbed's daemons must go to init, which reaps them.
    set_subreaper(not any("cluster" in name for name in request.fixturenames))
    yield box
    box.close()
    set_subreaper(False)


@pytest.fixture
def public(box):
    """A box that any user can enter, with a copy of the package."""
    need_root()
    need(os.path.exists("/usr/bin/python3"), "a system Python that any user can run")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        public = Box(Path(folder))
        shutil.copytree(ROOT / "nodelaunch", public.path / "nodelaunch")
        for path in (public.path, public.path / "marks"):
            path.chmod(0o777)
        yield public


@pytest.fixture(params=["fresh", "preload"])
def both_modes(box, request):
    """Runs a test with ordinary ranks, and again with forked ones."""
    if request.param == "preload":
        box.flags += ["--preload", "json"]


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def own_cluster():
    """For a test that harms its hosts."""
    with Cluster(4) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def slurm_cluster():
    with Cluster(slurm=True) as cluster:
        yield cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    excused = item.get_closest_marker("gpu") or item.get_closest_marker("shared_data")
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure in CI: {report.longrepr[2]}"
    return report
