"""A job on many hosts, from connecting to the closing report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.errors import LAUNCH_FAILED, NOT_FOUND, LaunchError
from nodelaunch.host.processes import read_process
from nodelaunch.host.programs import which
from nodelaunch.node.console import Console
from nodelaunch.node.front import run_guarded
from nodelaunch.node.journal import leave_result
from nodelaunch.node.loop import Loop
from nodelaunch.node.orders import Orders, signals_to_handle
from nodelaunch.node.spawn import raise_file_limit
from nodelaunch.node.state import LiveJob, make_job_folder, remove_folder, state_root, write_json
from nodelaunch.node.tree import Tree
from nodelaunch.plan.envfile import Setting
from nodelaunch.plan.hosts import Host
from nodelaunch.plan.ranges import counted
from nodelaunch.plan.runspec import RunSpec
from nodelaunch.remote.driver import Driver
from nodelaunch.remote.fleet import Fleet
from nodelaunch.remote.preflight import Preflight, Stopped
from nodelaunch.remote.transports import PROGRAMS
from nodelaunch.report.outcome import Cause
from nodelaunch.report.plans import show_plan


def run_fleet(
    spec: RunSpec,
    hosts: Sequence[Host],
    settings: Sequence[Setting],
    environ: Mapping[str, str],
    on_start: Callable[[], object],
) -> int:
    if not which(program := PROGRAMS[spec.launcher], environ):
        problem = f"--launcher {spec.launcher} needs {program}, which is not on PATH"
        raise LaunchError(f"{problem}; install it, or choose another launcher", NOT_FOUND)
    id, front = os.urandom(4).hex(), os.getpid()
    folder = f"{state_root(environ)}/{os.uname().nodename}-{id}"
    signals = signals_to_handle(spec.signals_to_handle)

    def drive(line: int) -> int:
        raise_file_limit()
        loop = Loop()
        tree = Tree(loop)
        orders = Orders(loop, tree, line, signals, spec.signals_to_handle)
        console = Console(loop, spec.verbosity, {**environ, **{s.name: s.value for s in settings}})
        for outlet in console.outlets:
            outlet.on_gone = orders.reader_gone
        launchers = tuple(filter(None, map(read_process, (front, os.getpid()))))
        LiveJob(id, folder, spec.words[0], None, launchers).save()
        fleet = Fleet(spec, hosts, environ, loop, tree, folder)
        with undo:
            cause = _drive(spec, settings, fleet, loop, console, orders, folder, on_start)
        leave_result(environ, cause)
        console.finish(cause is None, orders)
        return cause.status if cause else 0

    with contextlib.ExitStack() as undo:
        make_job_folder(folder)
        undo.callback(remove_folder, folder)
        return run_guarded(drive, signals)


def _drive(
    spec: RunSpec,
    settings: Sequence[Setting],
    fleet: Fleet,
    loop: Loop,
    console: Console,
    orders: Orders,
    folder: str,
    on_start: Callable[[], object],
) -> Cause | None:
    driver = Driver(spec, fleet, loop, console, orders)
    try:
        Preflight(spec, fleet, loop, console, lambda: orders.stop).run(settings)
    except (LaunchError, Stopped, OSError) as error:
        status = error.status if isinstance(error, LaunchError) else LAUNCH_FAILED
        refusal = orders.stop or Cause.now("launch", status, str(error))
        fleet.close(patience=0.2)
        console.error(refusal.summary)
        return refusal

    answers = [peer.said["ready"] for peer in fleet.peers]
    if spec.dry_run:
        rows, ranks = ([r for answer in answers for r in answer[key]] for key in ("rows", "ranks"))
        console.out.write(console, os.fsencode(show_plan(rows, ranks, spec.json) + "\n"))
        fleet.close(patience=2)
        return None
    ranks_in_all = counted(sum(answer["ranks"] for answer in answers), "rank")
    console.info(f"{ranks_in_all} on {counted(len(answers), 'host')}, by {spec.launcher}")
    on_start()
    _listen_for_stacks(folder, loop, driver)
    cause = driver.run(lambda text: _answer_stacks(folder, text))
    fleet.close(patience=0 if any("result" not in peer.said for peer in fleet.peers) else 5)
    if cause:
        console.catch_up(orders)
    driver.report(cause)
    return cause


def _listen_for_stacks(folder: str, loop: Loop, driver: Driver) -> None:
    """`nodelaunch stacks` writes to this FIFO, and then waits for stacks.json."""

    def on_request() -> None:
        os.read(fifo, 4096)
        driver.wants_stacks = True

    with contextlib.suppress(OSError):
        os.mkfifo(f"{folder}/ask", 0o600)
        fifo = os.open(f"{folder}/ask", os.O_RDWR | os.O_NONBLOCK)
        loop.watch(fifo, on_request)


def _answer_stacks(folder: str, text: str) -> None:
    with contextlib.suppress(OSError):
        write_json(f"{folder}/stacks.json", text)
