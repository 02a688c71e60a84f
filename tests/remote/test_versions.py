"""A driver and an agent of different releases say clearly that they cannot work together."""

import subprocess
import sys

import pytest

from cluster import await_nothing_left
from harness import LAUNCHER, ROOT, need

pytestmark = pytest.mark.shared_data  # the release comes from the repository's history


@pytest.fixture(params=["03e12dd", "69c5bc4"])
def released(box, request):
    """The words that start it."""
    archive = subprocess.run(
        ["git", "archive", request.param, "nodelaunch"], cwd=ROOT, capture_output=True
    )
    need(archive.returncode == 0, "the repository's history")
    (box.path / "released").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=box.path / "released", check=True)
    return ["env", f"PYTHONPATH={box.path}/released", *LAUNCHER]


@pytest.mark.parametrize("old", ["driver", "agent"])
def test_driver_and_agent(box, cluster, released, old):
    home = str(box.path / "released" if old == "agent" else ROOT)
    shim = f"#!{sys.executable}\nimport sys; sys.path.insert(0, {home!r})\n"
    python = box.write("python", shim + "del sys.argv[:2]; exec(sys.argv[0])\n", 0o755)
    words = ["run", "--host=node1:1,node2:1", f"--python={python}", box.script("ready()")]
    job = box.spawn([*cluster.on("login"), *(released if old == "driver" else LAUNCHER), *words])
    assert job.wait() == 2 and "install the same version everywhere" in job.err
    assert not box.marked("ready0")
    await_nothing_left(box)
