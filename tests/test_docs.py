"""The manual says what the product does."""

import re
import shlex
import subprocess
import sys

import pytest

import nodelaunch
from nodelaunch.cli.main import COMMANDS

from harness import LAUNCHER, ROOT, world_info
from machines import write_sysroot

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    block for page in PAGES for block in re.findall("(?s)```\\w+\n(.*?)```", page.read_text())
]
COMMAND = r"(?m)^(?:[$+] )?(?:python -m )?nodelaunch (.*train\.py.*)"


def test_flag_reference_is_in_step_with_the_parser():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/flags.py"], text=True)
    assert (ROOT / "docs/flags.md").read_text() == printed


@pytest.mark.parametrize("line", [line for block in BLOCKS for line in re.findall(COMMAND, block)])
def test_documented_command_plans_a_job(box, line):
    write_sysroot(box.path / "root", gpu_nodes=[0, 1])
    box.write("hosts", "boxa slots=2\nboxb slots=2\n")
    words = shlex.split(
        line.replace("$W", world_info({"a": [0], "b": [0]})).replace("$N", "1"), True
    )
    words.insert(words[0] in COMMANDS, "--dry_run")
    job = box.run(*words, env={"NODELAUNCH_SYSROOT": "root", "CUDA_VISIBLE_DEVICES": None})
    assert job.status == 0 and "train.py" in job.out


def test_links_lead_to_pages_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
            headings = re.findall("(?m)^#+ (.*)", (page.parent / target).read_text())
            assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings], page


def test_every_public_name_is_documented_and_loads():
    for name in nodelaunch.__all__:
        assert getattr(nodelaunch, name) and name in (ROOT / "docs/api.md").read_text()


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help(command):
    assert subprocess.check_output([*LAUNCHER, *command, "--help"]).startswith(b"usage: nodelaunch")


def test_bash_completes_commands_and_their_own_flags():
    script = subprocess.check_output([*LAUNCHER, "--completion", "bash"], text=True)
    ask = 'COMP_WORDS=(nodelaunch "$@"); COMP_CWORD=$#; _nodelaunch; echo "${COMPREPLY[@]}"'

    def complete(*words):
        return subprocess.check_output(["bash", "-c", f"{script}\n{ask}", "-", *words], text=True)

    assert complete("sub") == "submit\n"
    assert complete("run", "--hostf") == "--hostfile\n" and complete("--hostf") == "\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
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
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"nodelaunch", "psutil"}
    assert (site / "nodelaunch/py.typed").exists()

    installed = tmp_path / "env/bin/nodelaunch"
    flags = ["--nproc=2", "--preload=json", "--max_restarts=1"]
    job = box.spawn(
        [installed, *flags, box.script("dump(); exit(not ATTEMPT)")], env={"PYTHONPATH": None}
    )
    assert job.wait() == 0 and "ordinary way" not in job.err and list(box.dumps()) == [0, 1]
    assert (
        subprocess.check_output([installed, "--version"], text=True).split()[1]
        == nodelaunch.__version__
    )
