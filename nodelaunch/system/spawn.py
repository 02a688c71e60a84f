"""Starting a child that leads its own process group and dies with us."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import resource
import signal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NoReturn, TypeVar

from nodelaunch.control.codec import Decoder, encode
from nodelaunch.errors import LAUNCH_FAILED, NOT_EXECUTABLE, NOT_FOUND
from nodelaunch.system.keptpackage import own_command
from nodelaunch.system.programs import which
from nodelaunch.system.tree import Tree, die_with, nameless_file

ALL_SIGNALS = frozenset(map(int, signal.valid_signals())) - {signal.SIGKILL, signal.SIGSTOP}
_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)
T = TypeVar("T")

Stdio = tuple[int, int, int]


def raise_file_limit() -> None:
    """Thousands of ranks need thousands of pipes. Children get the inherited limit back."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_FILE_LIMIT[1], _FILE_LIMIT[1]))


@contextlib.contextmanager
def reserved_descriptors() -> Iterator[None]:
    """Hold a few back while ranks start: should the rest run out, stopping needs these."""
    with contextlib.ExitStack() as held:
        for _ in range(4):
            held.callback(os.close, os.dup(0))
        yield


@functools.cache
def _to_restore() -> list[int]:
    """The signals that we handle, and the two that Python ignores. Those that the user had
    ignored stay so.
    """
    handled = [signum for signum in ALL_SIGNALS if callable(signal.getsignal(signum))]
    return [*handled, signal.SIGPIPE, signal.SIGXFSZ]


def fork(child: Callable[[], int], stdio: Stdio) -> int:
    """Run `child` in a new process, which exits with what it returns."""
    parent, restore = os.getpid(), _to_restore()
    # Until the child has dropped our handlers, they would swallow a signal that is meant for it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, restore)
    try:
        pid = os.fork()
        if pid == 0:
            _become_child(child, stdio, parent, restore)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Parent and child both set the group, as either may run first.
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def _become_child(
    child: Callable[[], int], stdio: Stdio, parent: int, restore: list[int]
) -> NoReturn:
    status = LAUNCH_FAILED
    try:
        os.setpgid(0, 0)
        die_with(parent)
        for target, fd in enumerate(stdio):
            os.dup2(fd, target)
        signal.set_wakeup_fd(-1)
        for signum in restore:
            signal.signal(signum, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        status = child()
    except BaseException as error:
        os.write(2, f"nodelaunch: {error!r}\n".encode())
    finally:
        os._exit(status)


def own_python(module: str) -> list[str]:
    """The command for a helper that runs `module.main()`. Only SIGKILL ends it, as Slurm signals
    every process of a step.
    """
    deaf = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())"
    return own_command(f"{deaf}; import {module}; {module}.main()")


def spawn(
    argv: Sequence[str],
    environ: Mapping[str, str],
    stdio: Stdio,
    cpus: Collection[int] | None = None,
    keep: Collection[int] = (),
) -> int:
    """Start a program, without waiting for its exec. One that cannot run says why on its own
    stderr and exits with 126 or 127, as under a shell. `keep` names descriptors to pass on.
    """
    program = which(argv[0], environ) or argv[0]

    def execute() -> int:
        for fd in keep:
            os.set_inheritable(fd, True)
        if cpus:
            os.sched_setaffinity(0, cpus)
        resource.setrlimit(resource.RLIMIT_NOFILE, _FILE_LIMIT)
        try:
            os.execve(program, list(argv), environ)
        except OSError as error:
            hint = ""
            if error.errno in (errno.ENOEXEC, errno.ENOENT) and os.path.exists(program):
                hint = "; check its #! line"
            os.write(2, os.fsencode(f"nodelaunch: cannot run {argv[0]}: {error.strerror}{hint}\n"))
            return NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE

    return fork(execute, stdio)


def in_background(tree: Tree, work: Callable[[], T], then: Callable[[T | None], object]) -> None:
    """`then` gets the result, which the codec must know, or None if the work failed."""

    def run() -> int:
        with open(1, "wb", closefd=False) as out:
            out.write(encode(work()))
        return 0

    def on_exit(code: int, _: object) -> None:
        with open(answer, "rb") as file:
            file.seek(0)
            result = Decoder().decode(file.read()) if code == 0 else None
        then(result)

    try:
        answer = nameless_file()
        tree.adopt(fork(run, (answer, answer, answer)), on_exit, is_helper=True)
    except OSError:
        then(None)
