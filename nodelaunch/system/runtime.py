"""What an agent and a driver both run on: a front, and behind it a loop with a console.

The front is the process that the user holds. It relays signals and returns the status. The
supervisor is its child, in a session of its own. Whichever of the two is killed, the other one
cleans up.
"""

from __future__ import annotations

import contextlib
import os
import signal
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, NoReturn

from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.spec.flags import Spec
from nodelaunch.system.console import Console, open_screens
from nodelaunch.system.logs import LogWriter
from nodelaunch.system.loop import Loop
from nodelaunch.system.processes import Process, child_pids, read_process
from nodelaunch.system.signals import Signals, signals_to_handle
from nodelaunch.system.spawn import raise_file_limit
from nodelaunch.system.tree import Tree, become_subreaper
from nodelaunch.wording import signal_name

# How the supervisor ends after an error that nothing caught. Any exit code could be a rank's.
_BUG = signal.SIGRTMAX


class Runtime(NamedTuple):
    loop: Loop
    tree: Tree
    signals: Signals
    console: Console
    writer: LogWriter
    launchers: tuple[Process, ...]  # the front, then this process


def run_with_runtime(
    work: Callable[[Runtime], int],
    spec: Spec,
    secrets: Mapping[str, str],
    undo: contextlib.ExitStack,
    open_console: Callable[[Loop], Console] | None = None,
) -> int:
    """Do `work` behind a front, deliver its output, and return its status.

    `undo` is closed after the work. The caller closes it too, since either process may be killed.
    """
    front, handled = os.getpid(), signals_to_handle(spec.signals_to_handle)

    def guarded(line: int) -> int:
        with undo:
            raise_file_limit()
            loop = Loop()
            tree = Tree(loop)
            signals = Signals(loop, tree, line, handled, spec.signals_to_handle)
            if open_console:
                console = open_console(loop)
            else:
                screens = open_screens(loop, signals.reader_gone)
                console = Console(loop, screens, spec.verbosity, secrets)
            launchers = tuple(filter(None, map(read_process, (front, os.getpid()))))
            status = work(
                Runtime(loop, tree, signals, console, LogWriter(loop, console), launchers)
            )
        console.finish(status == 0, signals)
        return status

    return run_guarded(guarded, handled)


def run_guarded(supervise: Callable[[int], int], signals: Collection[int]) -> int:
    """Run `supervise(line)` in the supervisor. Each byte on `line` is one of `signals` that the
    user sent, and its end means that the front has died.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, children would leave no status
    become_subreaper()
    # Children that we inherit from a shell that ran `tee & exec nodelaunch`.
    bystanders = child_pids(os.getpid())
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    verdict, teller = os.pipe()
    watched = {*signals, signal.SIGCHLD}
    # Blocked until both processes have set their handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    pid = os.fork()
    if pid == 0:
        os.close(writer)
        os.close(verdict)
        _become_supervisor(lambda: supervise(reader), teller)
    os.close(reader)
    os.close(teller)

    loop = Loop()
    tree = Tree(loop)
    tree.helpers.update(bystanders)
    ended: list[int] = []
    tree.adopt(pid, lambda code, _: ended.append(code))

    def relay(signum: int) -> None:
        with contextlib.suppress(OSError):
            os.write(writer, bytes([signum]))

    def on_signal(signum: int) -> None:
        if signum == signal.SIGCHLD:
            tree.reap()
            return
        relay(signum)
        if signum == signal.SIGTSTP:
            _suspend()
            relay(signal.SIGCONT)  # The ranks go on even if the kernel did not stop this process.

    def on_verdict() -> None:
        # With a thread stuck in a frozen file system, the supervisor could never be reaped.
        loop.forget(verdict)
        if status := os.read(verdict, 1):
            loop.after(1, lambda: ended.append(status[0]))

    loop.watch(verdict, on_verdict)
    loop.on_signals(watched, on_signal)
    loop.run_until(lambda: ended)
    return ended[0] if ended[0] >= 0 else _clean_up_after(-ended[0], pid, loop, tree)


def _become_supervisor(supervise: Callable[[], int], teller: int) -> NoReturn:
    try:
        os.setsid()
        status = supervise()
        with contextlib.suppress(OSError):
            os.write(teller, bytes([status]))
        os._exit(status)
    except BaseException:
        traceback.print_exc()
    finally:
        signal.signal(_BUG, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_BUG])
        signal.raise_signal(_BUG)
        os._exit(LAUNCH_FAILED)


def _suspend() -> None:
    """Stop as Ctrl-Z would have stopped us, so that the shell sees it."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


def _clean_up_after(signum: int, pid: int, loop: Loop, tree: Tree) -> int:
    survivors = tree.kill()
    console = Console(loop, open_screens(loop))
    if signum == _BUG:
        console.error("the error above is a bug in nodelaunch, and the job was killed for it")
    else:
        console.error(
            f"the supervisor (pid {pid}) was killed by {signal_name(signum)}, and the job with it"
        )
    if survivors:
        console.error(describe_survivors(survivors))
    console.flush(patience=1)
    return LAUNCH_FAILED if signum == _BUG else 128 + signum


def describe_survivors(survivors: Sequence[Process]) -> str:
    names = ", ".join(f"{p.name} (pid {p.pid}, state {p.state})" for p in survivors[:20])
    return (
        f"still there after SIGKILL: {names}; a process in state D is stuck in a driver or a "
        "file system, and any other belongs to another user"
    )
