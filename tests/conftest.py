import ctypes
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from cluster import Cluster
from harness import LAUNCHER, ROOT, Box, free_port, need, need_root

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
    """Runs a test with ordinary ranks, and again with forked ones. It is for what a fork could
    change: a rank's parent, signals, descriptors, limits, hook and exit status.
    """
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
    excused = item.get_closest_marker("shared_data")
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure in CI: {report.longrepr[2]}"
    return report


# Each rank says where it is and counts steps, until the mark "done". The mark "fail" fails one.
STEPS = """
    import nodelaunch, socket
    on(signal.SIGUSR1, lambda: mark(f"usr{RANK}"))
    print("rank", RANK, "on", socket.gethostname()); ready()
    step = 0
    while not os.path.exists(MARKS + "/done"):
        nodelaunch.heartbeat(step=(step := step + 1)); time.sleep(0.02)
        if RANK == 1 and os.path.exists(MARKS + "/fail"):
            os.unlink(MARKS + "/fail"); raise ValueError("out of tape")
"""


@pytest.fixture
def steps(box):
    return box.script(STEPS)


@pytest.fixture
def with_a_spare(box, steps, cluster, slurm_cluster):
    """Starts two nodes and a spare. Returns a runner of commands, and one that awaits the end."""

    def start(how, *flags):
        bed = slurm_cluster if how == "submit" else cluster
        flags = ["--nproc_per_node=1", "--max_restarts=3", *flags, steps]

        def on(host, *words):
            return box.spawn([*bed.on(host), *LAUNCHER, *words])

        def cli(*words):
            job = on("node3" if how == "elastic" else "login", *words)
            job.wait()
            return job

        jobs = []
        if how == "elastic":
            store = ["--rdzv_backend=c10d", f"--rdzv_endpoint=node1:{free_port()}", "--rdzv_id=x"]
            agent = ["--nnodes=2", "--log_dir=logs", *store, *flags]
            jobs = [on(host, *agent) for host in ("node1", "node2")]
            box.ready(2)
            jobs.append(on("node3", *agent))
            jobs[-1].await_text("as a spare")
        elif how == "run":
            jobs = [on("login", "run", "--host=node[1-3]", "--nnodes=2", "--log_dir=logs", *flags)]
        elif how == "detach":
            assert cli("run", "--detach", "--host=node[1-3]", "--nnodes=2", *flags).status == 0
        else:
            assert cli("submit", "--nodes=2", "--spare_nodes=1", *flags).status == 0
        box.ready(2)
        return cli, lambda: max(job.wait() for job in jobs or [cli("wait", "train.py")])

    return start
