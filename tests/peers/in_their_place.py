"""A pytest plugin for scripts/peers: the peers' entry points run nodelaunch's command line."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCHER = [sys.executable, "-m", "nodelaunch"]
MOCKS = "it mocks torch's own classes, which another process does not see"
DIFFERENT = {
    "test_nproc_gpu_launch_configurations": MOCKS,
    "test_launch_elastic_worker_raise_exception": MOCKS,
    "test_launch_elastic_agent_raise_exception": MOCKS,
    "test_launch_shutdown": MOCKS,
    "test_parser_local": "a filter that leaves no host is an error, and not an empty job",
    "test_num_plus_parser": "--num_gpus and --num_nodes combine with the filters",
    "test_hostfiles_bad": "a host with no count is asked for its GPUs",
}


class Place:
    """Stands for the peers' functions. A refusal is their ValueError."""

    def __init__(self, folder):
        self.folder, self.calls = folder, folder / "calls"

    def run(self, *words):
        self.calls.touch()
        done = subprocess.run([*LAUNCHER, *words], capture_output=True, text=True)
        print(done.stdout, end="")
        print(done.stderr, end="", file=sys.stderr)
        if done.returncode:
            raise (ValueError if done.returncode == 2 else ChildProcessError)(done.stderr)
        return done.stdout

    def devices(self, lines, *flags):
        (hostfile := self.folder / "hosts").write_text("\n".join(lines))
        plan = self.run("run", f"--hostfile={hostfile}", *flags, "--dry_run", "--json", __file__)
        ranks = json.loads(plan)["ranks"]
        return {r["host"]: json.loads(f"[{r['env']['CUDA_VISIBLE_DEVICES']}]") for r in ranks}

    def filter(self, hosts, include_str="", exclude_str=""):
        lines = [f"{host} slots={len(slots)}" for host, slots in hosts.items()]
        return self.devices(lines, f"--include={include_str}", f"--exclude={exclude_str}")

    def hostfile(self, lines):
        return {host: len(ids) for host, ids in self.devices(lines, "--num_gpus=-1").items()}

    def deepspeed(self, args):
        Path("foo.py").touch()
        self.run("run", "--dry_run", *args)


@pytest.fixture(autouse=True)
def place(request, tmp_path, monkeypatch):
    place = Place(tmp_path)
    monkeypatch.chdir(tmp_path)
    if hasattr(request.module, "launch"):
        monkeypatch.setattr(request.module.launch, "main", lambda args: place.run(*args))
    if runner := getattr(request.module, "dsrun", None):
        monkeypatch.setattr(runner, "parse_resource_filter", place.filter)
        monkeypatch.setattr(runner, "_parse_hostfile", place.hostfile)
        monkeypatch.setattr(runner, "main", place.deepspeed)
    # First on PATH, so that DeepSpeed's own command never runs.
    command = tmp_path / "deepspeed"
    touch = shlex.join(["touch", str(place.calls)])
    command.write_text(f'#!/bin/sh\n{touch}\nexec {shlex.join(LAUNCHER)} run "$@"\n')
    command.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return place


def pytest_collection_modifyitems(items):
    for item in items:
        if why := DIFFERENT.get(item.name):
            item.add_marker(pytest.mark.xfail(reason=why, strict=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if not item.funcargs["place"].calls.exists():  # it would pass whatever nodelaunch does
        pytest.skip("it tests the peer's own functions, and launches nothing")
    return result
