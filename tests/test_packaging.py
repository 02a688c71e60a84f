"""The package as a user installs it."""

import os
import subprocess
import sys

import pytest

import nodelaunch

from harness import ROOT, TRAIN, need_torch


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_package_runs_outside_the_checkout(box, tmp_path, source):
    clone, pip = tmp_path / "clone", [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    wanted = f"git+file://{clone}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, clone], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    subprocess.run([*pip, "--python", tmp_path / "env/bin/python", "install", wanted], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {
        "nodelaunch",
        "psutil",
        "cloudpickle",
    }
    assert (site / "nodelaunch/py.typed").exists()

    installed = tmp_path / "env/bin/nodelaunch"
    flags = ["--nproc=2", "--preload=json", "--max_restarts=1"]
    job = box.spawn(
        [installed, *flags, box.script("dump(); exit(not ATTEMPT)")], env={"PYTHONPATH": None}
    )
    assert job.wait() == 0 and "--preload: " not in job.err and list(box.dumps()) == [0, 1]
    assert (
        subprocess.check_output([installed, "--version"], text=True).split()[1]
        == nodelaunch.__version__
    )

    code = "import nodelaunch, os; print(nodelaunch.launch(lambda: os.getenv('RANK'), (), 2))"
    job = box.spawn([installed.with_name("python"), "-c", code], env={"PYTHONPATH": None})
    assert (job.wait(), job.out) == (0, "{0: '0', 1: '1'}\n")

    # Its main job, with torch in another environment, as the launcher needs none.
    need_torch()
    env = {"PYTHONPATH": None, "PYTHON_EXEC": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    job = box.spawn([installed, "--nproc=2", TRAIN, "--steps=20"], env=env)
    assert job.wait() == 0 and "world of 2" in job.out and "step 20 loss" in job.out

    path = f"{os.path.dirname(sys.executable)}:{box.env['PATH']}"
    line = "PYTHONPATH= torchrun train.py"  # which only the shim can serve
    job = box.spawn(
        [installed, "exec", "--max_restarts=1", "--", "sh", "-c", line], env={"PATH": path}
    )
    assert job.wait() == 0 and "restart 1 of 1" in job.err
