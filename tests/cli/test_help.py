"""--help, and completion in real shells."""

import os
import subprocess
import sys

import pytest

from nodelaunch.cli.commands import COMMANDS

from harness import LAUNCHER, need_program
from terminal import Terminal


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help(command):
    assert subprocess.check_output([*LAUNCHER, *command, "--help"]).startswith(b"usage: nodelaunch")


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab_completes_commands_their_own_flags_and_files(box, shell):
    need_program(shell)
    box.script("")
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{box.env['PATH']}", "HOME": str(box.path)}
    with Terminal(box, env, shell) as terminal:
        terminal.type(f'eval "$(nodelaunch --completion {shell})"\n')
        terminal.type('nodelaunch() { echo "<$*>"; }; echo set-$((1 + 1))\n')
        terminal.expect("set-2")
        for typed, completed in (
            ("sub\t", "submit"),
            ("run --hostf\thos", "run --hostfile hos"),
            ("--hostf\t", "--hostf"),
            ("--nproc_p\t2 tra\t", "--nproc_per_node 2 train.py"),
            ("tra\t", "train.py"),
            ("--max-res\t", "--max-restarts"),
        ):
            terminal.expect("ready> ")
            terminal.type(f"nodelaunch {typed}\n")
            terminal.expect(f"<{completed}>")
