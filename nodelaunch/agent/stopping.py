"""The one way in which ranks are stopped, whatever the reason."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence

from nodelaunch.control.lastwords import last_words
from nodelaunch.spec.flags import Spec
from nodelaunch.system.processes import Process, catches, commands_of, descendants, outlives
from nodelaunch.system.rank import Rank
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.tree import Tree, send_signal

_LOOK_EVERY = 0.02


def stop_ranks(
    runtime: Runtime, ranks: Sequence[Rank], grace: Callable[[], float], spec: Spec
) -> list[Process]:
    """Signal the ranks, give them one shared grace, then kill. Returns any survivors."""
    tree, signals = runtime.tree, runtime.signals

    def grace_unless_hurried() -> float:
        return 0 if signals.hurry else grace()

    # Under --no_python a rank may be a shell, with the real trainer some generations below it.
    stop_tree(tree, ranks, signals.stop_signal, grace_unless_hurried, not spec.runs_python)
    for rank in ranks:
        if not rank.end:
            rank.sent.add(signal.SIGKILL)
    _await_wrappers(runtime, ranks, spec.wrap_timeout)
    return tree.kill()


def stop_tree(
    tree: Tree, ranks: Sequence[Rank], signum: int, grace: Callable[[], float], by_generation: bool
) -> None:
    """Ask every process to end, and wait until all have or the grace is over.

    A rank's descendants are left alone until it has exited, since it may need its DataLoader
    workers to finish a checkpoint. With `by_generation`, the same holds for each descendant's own
    descendants. The exception is a shell that handles the signal: it runs its handler only after
    its foreground command has ended, so that command is signalled at once.
    """
    began = time.monotonic()

    def left() -> float:  # The grace can change, as when a signal comes during a restart.
        return began + grace() - time.monotonic()

    told: set[tuple[int, int]] = set()

    def tell(processes: Iterable[Process], signum: int) -> None:
        for process in processes:
            if process.identity not in told:
                told.add(process.identity)
                send_signal(process, signum)
                send_signal(process, signal.SIGCONT)

    running = {rank.process.pid: rank for rank in ranks if not rank.end}
    # These are listed before any signal is sent, so that what a shell's handler starts is spared.
    shells = [rank.process for rank in running.values() if outlives(rank.process, signum)]
    foreground = [command for shell in shells for command in commands_of(shell, background=False)]
    background = [command for shell in shells for command in commands_of(shell, background=True)]
    background = [c for c in background if c.identity not in {f.identity for f in foreground}]
    for rank in running.values():
        rank.ask_to_stop(signum)
    groups, of_wrappers = {rank.child.pid for rank in running.values()}, _of_wrappers(ranks)
    for process in tree.members():
        is_told = process.pid in running or process.pid in of_wrappers
        if signum == signal.SIGINT and process.group in groups and not is_told:
            send_signal(process, signum)  # SIGINT goes to the whole group, as from a terminal.
        send_signal(process, signal.SIGCONT)
    if signum != signal.SIGINT:
        tell(foreground, signal.SIGTERM)

    seen = None
    while not tree.is_empty() and left() > 0:
        if seen != (now := (tree.reaped, sum(not rank.end for rank in ranks))):
            seen = now
            tell(_orphans(tree, ranks, by_generation), signal.SIGTERM)
        if left() < grace() / 2:  # The shell's handler has had time to pass the signal on.
            tell(background, signal.SIGTERM)
        _hurry_ranks_that_lost_a_peer(ranks)
        tree.await_change(min(left(), _LOOK_EVERY), unless=lambda: left() <= 0)


def _of_wrappers(ranks: Sequence[Rank]) -> set[int]:
    """The pids of each wrapper, and of what it has started other than its rank."""
    found: set[int] = set()
    for rank in ranks:
        if rank.has_wrapper_left:
            beside = descendants(rank.child.pid, without=[rank.process.pid])
            found |= {rank.child.pid, *(process.pid for process in beside)}
    return found


def _await_wrappers(runtime: Runtime, ranks: Sequence[Rank], timeout: float) -> None:
    """Kill the ranks, and give their --wrap commands, such as profilers, time to write a file."""
    deadline, groups = time.monotonic() + timeout, {rank.child.pid for rank in ranks}
    while (of_wrappers := _of_wrappers(ranks)) and not runtime.signals.hurry:
        if time.monotonic() >= deadline:
            runtime.console.warning(f"--wrap has not finished in {timeout:g} s; see --wrap_timeout")
            return
        running = {rank.process.pid for rank in ranks if not rank.end}
        for process in runtime.tree.members():  # Daemons are spared, as they may be a wrapper's.
            is_of_rank = process.group in groups or process.pid in running
            if is_of_rank and process.pid not in of_wrappers:
                send_signal(process, signal.SIGKILL)
        runtime.tree.await_change(0.1)


def _hurry_ranks_that_lost_a_peer(ranks: Sequence[Rank]) -> None:
    """A rank that a lost peer has brought down takes a second to free torch's modules. Python
    drops its signal handlers before that, and after its threads and atexit handlers have ended:
    from then on the rank can save nothing, and a second SIGTERM ends it.
    """
    for rank in ranks:
        if not rank.end and last_words(rank.streams[1].tail).lost_peer:
            pid = rank.process.pid
            if not (catches(pid, signal.SIGTERM) or catches(pid, signal.SIGINT)):
                rank.ask_to_stop(signal.SIGTERM)


def _orphans(tree: Tree, ranks: Sequence[Rank], by_generation: bool) -> list[Process]:
    """The processes that no running rank can still need."""
    running = {rank.process.pid for rank in ranks if not rank.end}
    running |= {rank.child.pid for rank in ranks if rank.has_wrapper_left}
    ended = {rank.child.pid for rank in ranks if rank.end}
    found: dict[int, Process] = {}
    for process in tree.members(without=running):
        if process.parent == os.getpid():
            # A daemon that has left its group could be any rank's, so it stays until all have
            # ended.
            if not running or process.group in ended:
                found[process.pid] = process
        elif process.parent in found and not by_generation:
            found[process.pid] = process
    return list(found.values())
