"""The manual says what the product does."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import nodelaunch
from nodelaunch.cli.commands import COMMANDS
from nodelaunch.spec.commandflags import FLAGS
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.hostfile import parse_hostfile

from harness import LAUNCHER, PEER_TORCH, ROOT, free_port, need_torch, until, world_info
from machines import write_sysroot

PAGES = {page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
# The testbed has three hosts with two GPUs each.
ON_THE_TESTBED = {
    "boxa": "node1",
    "boxb": "node2",
    "--nproc_per_node 8": "--nproc_per_node 2",
    "gpu[01-16]": "node[1-2]",
    ":0,2": ":0,1",
    "--nodes 8": "--nodes 3",
    "gpus_per_node 8": "gpus_per_node 2",
    "gpus_per_node=8": "gpus_per_node=2",
    "--node_rank=1": "--node_rank=$N",
    "=B64": "=$W",
}
# In an order in which one job can take them all.
ABOUT_A_JOB = ["status", "logs", "stacks", "snapshots", "report", "restart", "signal", "drain"]
ABOUT_A_JOB += ["stop", "clean"]


def blocks(*languages):
    found = (
        block for text in PAGES.values() for block in re.findall(r"(?s)```(\w*)\n(.*?)```", text)
    )
    return [text for language, text in found if language in languages]


def examples():
    """Those in the manual, and those that --help prints."""
    helps = [
        __import__(f"nodelaunch.cli.{module}", fromlist=["HELP"]).HELP
        for module in {"agent", *(module for module, _ in COMMANDS.values())}
    ]
    text = "\n".join([*blocks("sh", "console", "diff"), *helps])
    lines = re.findall(r"(?m)^(?:[$+ ] )?(nodelaunch .*)", text)
    return sorted({*lines, *re.findall(r"\| `(nodelaunch .*train.py)`", PAGES[ROOT / "README.md"])})


def is_about_a_job(line):
    """The guides call their job "lm", and its folder of snapshots "snapshots"."""
    return line.split()[1] in ABOUT_A_JOB


def for_the_testbed(text):
    for old, new in ON_THE_TESTBED.items():
        text = text.replace(old, new)
    return text


@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("line", [line for line in examples() if not is_about_a_job(line)])
def test_documented_command_runs(box, slurm_cluster, line):
    box.script("dump()")
    box.write("hosts", "node1 slots=2\nnode2 slots=2\nnode3 slots=2\n")
    shutil.copytree(ROOT / "tests/released/snapshots-2/replicated", box.path / "pretrained")
    line = line.replace("--multi_gpu", f"--multi_gpu --main_process_port {free_port()}")
    line = for_the_testbed(line).replace("nodelaunch", shlex.join(LAUNCHER), 1)
    env = {"W": world_info({"node1": [0], "node2": [0]}), "CUDA_VISIBLE_DEVICES": "0,1"}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{box.env['PATH']}"
    if "--numa_binding" in line:
        write_sysroot(box.path / "root", gpu_nodes=[0, 1])
        env["NODELAUNCH_SYSROOT"] = "root"
    by_hand = re.search("--nnodes|--world_info", line)  # on each node
    jobs = [
        box.spawn(
            [*slurm_cluster.on(host), "sh", "-c", line],
            env={**env, "N": str(n)},
        )
        for n, host in enumerate(["node1", "node2"] if by_hand else ["login"])
    ]
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    if "submitted job" in jobs[0].out or "--detach" in line:
        assert box.spawn([*slurm_cluster.on("login"), *LAUNCHER, "wait", ".*"]).wait() == 0

    seen = box.dumps()
    if re.search("--dry_run|--script_only", line):
        assert "train.py" in jobs[0].out and not seen
    elif "train.py" in line:
        assert list(seen) == list(range(int(seen[0]["env"]["WORLD_SIZE"]))) and len(seen) > 1
        assert ("3e-4" in seen[0]["argv"]) == ("3e-4" in line)
    else:
        assert ('"ok": true' if "--json" in line else "the all-reduce works") in jobs[0].out


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_documented_commands_watch_and_steer_a_job(box, slurm_cluster):
    need_torch(PEER_TORCH)
    source = """
        import torch; from nodelaunch import snapshot
        state = snapshot.State(weights=torch.ones(3))
        for step in range(state.restore() + 1, 10**4): state.save(step); ready(); time.sleep(0.1)
    """

    def run(*words):
        job = box.run(*words, via=slurm_cluster.on("login"))
        assert job.status == 0, words
        return job

    flags = ["--nodes=2", "--spare_nodes=1", "--max_restarts=10", "--snapshot_dir=snapshots"]
    run("submit", "--name=lm", "--nproc_per_node=1", *flags, box.script(source))
    until(lambda: len(list(box.path.glob("snapshots/step-*1-*/*.pt"))) == 2)
    until(lambda: "disk" in run("snapshots", "lm").out, pause=0.5)
    lines = [shlex.split(line)[1:] for line in examples() if is_about_a_job(line)]
    for words in sorted(lines, key=lambda words: ABOUT_A_JOB.index(words[0])):
        if words[0] == "signal":  # Only ranks that have begun to save ignore it.
            for mark in box.path.glob("marks/ready*"):
                mark.unlink()
            box.ready(2)
        run(*words)
    slurm_cluster.await_empty_queue()
    assert {words[0] for words in lines} == set(ABOUT_A_JOB)
    assert (box.path / "exported/.metadata").exists()


@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("source", blocks("python"), ids=lambda source: source.split("\n")[2][:24])
def test_documented_python_runs(box, slurm_cluster, source):
    box.script("dump()")
    job = box.spawn([*slurm_cluster.on("login"), sys.executable, "-c", for_the_testbed(source)])
    assert job.wait() == 0
    assert job.out.split() == (["completed", "0"] if "submit" in source else [])


@pytest.mark.xdist_group("slurm")
def test_documented_job_file_runs(box, slurm_cluster):
    shutil.copytree(ROOT / "scripts/examples/roles", box.path, dirs_exist_ok=True)
    box.write("job.toml", *(block for block in blocks("toml") if "roles" in block))
    job = box.spawn([*slurm_cluster.on("login"), *LAUNCHER, "submit", "--wait", "job.toml"])
    assert job.wait() == 0 and "trainer 1: " in job.out


def test_documented_defaults_are_taken(box):
    box.write("pyproject.toml", *(block for block in blocks("toml") if "tool" in block))
    job = box.run("submit", "--dry_run", "train.py")
    assert job.status == 0 and job.err.count("is from pyproject.toml") == 5


def test_documented_pod_has_the_variables_of_flags():
    names = re.findall(r"NODELAUNCH_(\w+), value: \"?(\w+)", *blocks("yaml"))
    assert names and all(Spec.declared()[name.lower()].accepts(value) for name, value in names)


def test_first_job_goes_as_its_page_says(box):
    need_torch()
    page = PAGES[ROOT / "docs/first-job.md"]
    box.write("train.py", re.search(r"(?s)```py\n(.*?)```", page)[1])
    commands = re.findall(r"(?m)^`?nodelaunch ([^`\n]*)", page)
    failed, recovered, report = (box.run(*line.split()) for line in commands)
    assert failed.status == 1 and 'raise KeyError("shard-0042")' in failed.report
    assert recovered.status == 0 and "rank 1 is one of 2" in recovered.out
    assert report.status == 0 and "shard-0042" in report.out


def test_documented_hostfile_is_read():
    found = (parse_hostfile(block, "hosts") for block in blocks("") if "slots=" in block)
    slots = [[host.slots for host in hosts] for hosts in found]
    assert slots == [[1, 1, 1], [8, 2, 8, *[None] * 16]]


def test_changelog_begins_with_this_version():
    versions = re.findall(r"(?m)^## (.*)", PAGES[ROOT / "CHANGELOG.md"])
    numbers = [tuple(map(int, version.split("."))) for version in versions]
    assert versions[0] == nodelaunch.__version__ and numbers == sorted(set(numbers), reverse=True)


def test_flag_reference_is_in_step_with_the_parser():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/flags.py"], text=True)
    assert PAGES[ROOT / "docs/flags.md"] == printed


def test_flags_in_the_text_exist():
    ours = {flag for kind in (Spec, *FLAGS.values()) for flag in kind.spellings()}
    # Other programs' flags have no underscore, or stand here.
    excused = {"--a_b", "--local_rank", "--multi_gpu", "--num_processes", "--print_completion"}
    for page, text in PAGES.items():
        assert set(re.findall(r"--[a-z]+_[a-z_]+", text)) <= ours | excused, page


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def test_links_lead_to_pages_and_headings():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            headings = re.findall(
                "(?m)^#+ (.*)", (page.parent / (target or page)).read_text("latin-1")
            )
            assert not anchor or anchor in map(anchor_of, headings), (page, anchor)


def test_files_that_the_manual_names_exist():
    for page, text in PAGES.items():
        for name in re.findall(r"`((?:[\w/]+/)\w+\.py|scripts/[\w/]+)\b", text):
            assert (ROOT / name).exists() or (ROOT / "nodelaunch" / name).exists(), (page, name)


def test_every_public_name_is_documented_and_loads():
    for name in nodelaunch.__all__:
        assert getattr(nodelaunch, name) and name in PAGES[ROOT / "docs/api.md"]
