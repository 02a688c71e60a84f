"""Compile caches as the agent sees them. They follow the job to a spare and through a requeue, and
a rank that is killed leaves nothing in them that the next attempt would trip over.

worker/compiling.py tells whether a rank compiles. Until one does, no helper is started.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from nodelaunch.control import cachemessages as m
from nodelaunch.control.codec import Decoder, encode
from nodelaunch.control.commands import Order, Start
from nodelaunch.control.lifecycle import Exit
from nodelaunch.spec.plan import Plan, RankPlan, interpreter
from nodelaunch.system.channel import LineReader
from nodelaunch.system.feature import Feature, NodeJob, Note, Reporter
from nodelaunch.system.files import remove_folder
from nodelaunch.system.processes import Process
from nodelaunch.system.rank import Outcome, Rank
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import in_background, own_python, spawn
from nodelaunch.system.tree import send_signal
from nodelaunch.warm.compilenotes import CompileNote, read_notes
from nodelaunch.wording import counted
from nodelaunch.worker.compiling import INDUCTOR, LOCK, TRITON, lock_stamp

_LOOK_EVERY = 1.0
_SWEEP_WAIT = 5.0  # A file system that is slower than this does not hold up the restart.
_CLOCK_SKEW = 60.0  # Between this host and a file server.


class CompileCaches(Feature):
    def __init__(self, job: NodeJob, runtime: Runtime, note: Note, report: Reporter) -> None:
        self._job, self._runtime, self._note, self._report = job, runtime, note, report
        self._folder = job.starter.cache_folder
        self._plan: Plan | None = None  # Of the running attempt.
        self._attempts: set[int] = set()  # Those in which this node has run ranks.
        self._shared: m.Share | None = None
        self._sharer: Process | None = None
        self._taken: set[str] = set()  # The digests of the offers that have been fetched.
        self._is_fetching = False
        self._problem = ""
        # Gets the kinds of code in a cache that has been fetched.
        self.on_fetched: Callable[[Sequence[str]], object] = lambda _: None

    def start(self) -> None:
        rendezvous = self._job.rendezvous
        has_spares = (rendezvous.agents or math.inf) > rendezvous.min_nodes
        if self._folder or (rendezvous.assigns_ranks and has_spares):
            self._look_for_caches()

    def begin_attempt(self, plan: Plan, start: Start, ranks: Sequence[Rank]) -> None:
        if self._folder and self._job.starter.earlier_attempts and not self._attempts:
            self._fetch(m.Fetch((), self._folder, plan.world.node_rank // _stride(plan)))
        self._plan = plan
        self._attempts.add(plan.attempt.number)

    # Offering

    def _look_for_caches(self) -> None:
        self._runtime.loop.after(_LOOK_EVERY, self._look_for_caches)
        if not (plan := self._plan):
            return
        slot, distance = divmod(plan.world.node_rank, _stride(plan))
        folders = () if distance else _cache_folders(plan.ranks)
        shared = self._shared
        if folders and not (shared and shared.slot == slot and set(folders) <= set(shared.folders)):
            if self._sharer:
                send_signal(self._sharer, signal.SIGKILL)
            self._shared = m.Share(folders, slot, self._folder, plan.world.master_addr)
            self._sharer = self._start_helper(self._shared, self._on_packed, lambda: None)

    def _on_packed(self, offer: m.CacheOffer) -> None:
        self._taken.add(offer.digest)
        self._runtime.console.debug("the compile cache is on offer to other nodes")
        self._report(offer._replace(attempt=max(self._attempts)))

    # Fetching

    def on_order(self, order: Order) -> None:
        if isinstance(order.command, m.CacheOffers) and not self._is_fetching:
            offers = (offer for offer in order.command.offers if offer.digest not in self._taken)
            if wanted := tuple(offer for offer in offers if offer.attempt not in self._attempts):
                self._taken.update(offer.digest for offer in wanted)
                self._fetch(m.Fetch(wanted))

    def _fetch(self, order: m.Fetch) -> None:
        def on_exit() -> None:
            self._is_fetching = False

        self._is_fetching = bool(self._start_helper(order, self._on_fetched, on_exit))

    def _on_fetched(self, fetched: m.Fetched) -> None:
        console, host = self._runtime.console, self._job.world.host
        if fetched.problem and not self._problem:
            self._problem = fetched.problem
            console.warning(f"{host} goes without the job's compile cache: {fetched.problem}")
        if fetched.files:
            self._note("compile_cache", files=fetched.files)
            console.info(f"{counted(fetched.files, 'file')} of the job's compile cache fetched")
        self.on_fetched(fetched.kinds)

    def _start_helper(
        self, order: object, on_message: Callable[..., object], on_exit: Callable[[], object]
    ) -> Process | None:
        """In the ranks' Python and with their variables, which say where the caches are."""
        job, runtime = self._job, self._runtime
        command = [interpreter(job.machine), *own_python("nodelaunch.warm.cachehelper")[1:]]
        environ = {**job.machine.environ, **job.provisional_plan.ranks[0].env}
        environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

        def on_line(line: bytes) -> None:
            with contextlib.suppress(ValueError):  # Something has printed before main() began.
                on_message(Decoder().decode(line))

        def on_end() -> None:
            os.close(news)
            on_exit()

        with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
            (stdin, orders), (news, stdout) = os.pipe(), os.pipe()
            for fd in (stdin, orders, stdout, nowhere := os.open(os.devnull, os.O_WRONLY)):
                closing.callback(os.close, fd)
            LineReader(runtime.loop, news, on_line, on_end)
            os.write(orders, encode(order) + b"\n")
            pid = spawn(command, environ, (stdin, stdout, nowhere))
            return runtime.tree.adopt(pid, lambda *_: None, is_helper=True)
        return None

    # Cleaning up

    def end_attempt(self, outcome: Outcome) -> None:
        plan, self._plan = self._plan, None
        if plan and outcome.cause and (notes := set(read_notes(plan.ranks))):
            done: list[object] = []
            sweep = partial(_sweep, notes, since=outcome.started - _CLOCK_SKEW)
            in_background(self._runtime.tree, sweep, done.append)
            self._runtime.loop.run_until(lambda: done, _SWEEP_WAIT)

    def finish(self, exit: Exit) -> None:
        """Slurm may requeue a job that it has stopped, or whose node it has lost."""
        cause = exit.finish.cause
        is_over = exit.is_decided and not exit.finish.requeue and (not cause or cause.is_failure)
        if self._folder and self._sharer and is_over:
            send_signal(self._sharer, signal.SIGKILL)
            self._runtime.writer.run(self._folder, partial(remove_folder, self._folder))


def _stride(plan: Plan) -> int:
    """From one node that offers its caches to the next."""
    return math.ceil(plan.world.nodes / m.SLOTS)


def _cache_folders(ranks: Iterable[RankPlan]) -> tuple[tuple[str, str], ...]:
    """The first of each kind. Inductor keeps Triton's inside its own, unless it is told not to."""
    found: dict[str, str] = {}
    for kind, _, path in read_notes(ranks):
        is_inside = path.startswith(tuple(f"{each}/" for each in found.values()))
        if kind in (INDUCTOR, TRITON) and not is_inside:
            found.setdefault(kind, path)
    return tuple(found.items())


def _sweep(notes: Iterable[CompileNote], since: float) -> None:
    from nodelaunch.warm.cachefiles import remove_unfinished

    for kind, stamp, path in notes:
        with contextlib.suppress(OSError):
            if kind == LOCK and lock_stamp(os.stat(path)) == stamp:
                os.unlink(path)
            elif kind == INDUCTOR:
                remove_unfinished(path, since)
