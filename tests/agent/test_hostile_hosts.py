"""Other users, containers, old kernels and tight limits."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nodelaunch.system.processes import read_process
from nodelaunch.system.tree import send_signal

from harness import FOREVER, NOBODY, alive, need_program, need_root

FAMILY = "child(f'child{RANK}'); daemon(f'daemon{RANK}'); print('up'); ready(); idle()"


def patched(box, source):
    """The words that start the launcher with a stand-in for something this kernel cannot do."""
    path = box.write("patched.py", f"{source}\nfrom nodelaunch.cli.main import main\nmain()\n")
    return [sys.executable, path, *box.flags]


def test_works_as_another_user_with_a_pipe_it_cannot_reopen(box, both_modes, public):
    command = ["/usr/bin/python3", "-m", "nodelaunch", *box.flags, "--nproc_per_node", 2]
    job = public.spawn([*command, public.script(FAMILY)], stdout=subprocess.PIPE, **NOBODY)
    assert psutil.Process(public.ready(2)[0]).uids().real == 65534
    assert job.process.stdout.readline() == b"up\n"
    job.process.stdout.close()
    assert job.wait() == 129
    assert not box.leftovers()


def test_works_as_pid_1_of_a_container(box, both_modes):
    need_root()
    source = "on(signal.SIGTERM, lambda: (mark(f'saved{RANK}'), os._exit(0)))\n" + FAMILY
    unshare = [need_program("unshare"), "--pid", "--fork", "--mount-proc"]
    job = box.launch(2, source, "--grace", FOREVER, via=unshare)
    box.ready(2)
    (front,) = psutil.Process(job.pid).children()
    assert f"NSpid:\t{front.pid}\t1\n" in Path(f"/proc/{front.pid}/status").read_text()
    front.terminate()
    assert job.wait() == 143
    assert box.marked("saved0") and box.marked("saved1")


@pytest.mark.parametrize(
    "old_kernel",
    [
        "import os, signal; vars(signal).pop('pidfd_send_signal', 0)\n"  # as conda builds Python
        "for name in ('pidfd_open', 'memfd_create'): vars(os).pop(name, 0)",
        "from nodelaunch.system import tree; tree._libc.memfd_create = lambda *_: -1",
        "import os\ndef missing(pid): raise OSError(38, 'ENOSYS')\nos.pidfd_open = missing",
        "import os\nreal = os.path.exists\n"
        "os.path.exists = lambda path: not path.endswith('/children') and real(path)",
    ],
    ids=["conda", "no memfd", "no pidfd", "no list of children"],
)
def test_old_kernel_still_leaves_nothing(box, old_kernel):
    job = box.spawn([*patched(box, old_kernel), "--nproc_per_node", 2, box.script(FAMILY)])
    box.ready(2)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert not box.leftovers()


def test_bug_in_the_supervisor_is_owned_up_to_and_leaves_nothing(box, both_modes):
    broken = "from nodelaunch.agent import attempt\nattempt.stop_ranks = None"
    job = box.spawn([*patched(box, broken), "--nproc_per_node", 2, box.script(FAMILY)])
    box.ready(2)
    job.signal(signal.SIGTERM)
    assert job.wait() == 125
    assert "TypeError" in job.err and "is a bug in nodelaunch" in job.err
    assert not box.leftovers()


def test_process_that_outlives_sigkill_is_named(box):
    unkillable = (
        "from nodelaunch.system import tree\ntree.KILL_WAIT = 0.2\nreal = tree.send_signal\n"
        "tree.send_signal = lambda p, signum: p.name == 'sleep' or real(p, signum)"
    )
    script = box.script("daemon('stuck', stubborn=True)")
    job = box.spawn([*patched(box, unkillable), "--grace", 0.1, "--linger", 0.1, script])
    assert job.wait() == 125
    assert f"still there after SIGKILL: sleep (pid {box.pid('stuck')}," in job.err


def test_process_that_took_over_a_pid_is_not_signalled(box):
    job = box.spawn(["sleep", "280"])
    current = read_process(job.pid)
    assert not send_signal(current._replace(started=current.started - 1), signal.SIGKILL)
    assert alive(job.pid)
    assert send_signal(current, signal.SIGKILL)
    assert job.wait() == -signal.SIGKILL


def test_low_soft_file_limit_is_no_obstacle_and_reaches_the_ranks(box, both_modes):
    source = "import resource; print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])"
    job = box.launch(30, source, via=["prlimit", "--nofile=40:4096"])
    assert job.wait() == 0
    assert job.out == "40\n" * 30


def test_running_out_of_descriptors_is_a_clean_failure(box, both_modes):
    job = box.launch(30, "idle()", via=["prlimit", "--nofile=40:40"])
    assert job.wait() == 125
    assert "Too many open files" in job.err and "Traceback" not in job.err
    assert not box.leftovers()


def test_closed_stdio_is_harmless(box, both_modes):
    job = box.launch(1, "print('x'); mark('done')", via=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"])
    assert job.wait() == 0
    assert box.marked("done")
