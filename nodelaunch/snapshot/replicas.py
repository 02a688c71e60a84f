"""The agent's side of replicas: it runs the replicator, and gives it the slots that
control/guests.py has chosen.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Mapping

from nodelaunch.control.codec import Decoder, encode
from nodelaunch.control.guests import SendReplicas, Slot
from nodelaunch.control.lastwords import last_words
from nodelaunch.control.slots import Slots
from nodelaunch.snapshot import replicamessages
from nodelaunch.snapshot.header import Header
from nodelaunch.snapshot.memory import SlotMemory
from nodelaunch.snapshot.replicamessages import Arrived, Incoming, Listening, Outgoing, Setup
from nodelaunch.system.channel import LineReader
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import own_python, spawn
from nodelaunch.system.tree import nameless_file, send_signal
from nodelaunch.wording import amount, describe_exit

_COPIES_FOR_A_SLOW_LINK = 2  # Of its own state, beside the two that a rank always has.
_COPIES_OF_A_REPLICA = 2  # The protected one, and the next.


class Replicas:
    """Lasts for one round, with its replicator. It calls `then` after it has changed the slots."""

    def __init__(
        self,
        runtime: Runtime,
        environ: Mapping[str, str],
        python: str,
        setup: Setup,
        slots: Slots,
        memory: SlotMemory,
        then: Callable[[], object],
    ) -> None:
        """`python` is the ranks' interpreter, as the agent's may have no torch. Raises OSError."""
        self._count, self._slots, self._memory, self._then = setup.partners, slots, memory, then
        self._decoder = Decoder(replicamessages)
        self._waiting: list[Incoming] = []  # For this node to hear of their transfer.
        self._filling: dict[int, list[Slot]] = {}  # By link.
        self._began: dict[int, tuple[int, float]] = {}  # By link: the step, and when it began.
        self._console, self._is_stopped = runtime.console, False
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            (stdin, self._orders), (self._news, stdout) = os.pipe(), os.pipe()
            self._log = nameless_file()
            for fd in (stdin, stdout):
                theirs.callback(os.close, fd)
            for fd in (self._orders, self._news, self._log):
                ours.callback(os.close, fd)
            command = [python, *own_python("nodelaunch.snapshot.replicator")[1:]]
            environ = {**environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            pid = spawn(command, environ, (stdin, stdout, self._log))
            self._descriptors = ours.pop_all()
        self._reader = LineReader(runtime.loop, self._news, self._on_line, lambda: None)
        self._process = runtime.tree.adopt(pid, self._on_exit, is_helper=True)
        self._tell(setup)

    def stop(self) -> None:
        self._is_stopped = True
        send_signal(self._process, signal.SIGKILL)

    def send(self, order: SendReplicas) -> None:
        fds = [(slot.rank, self._memory.fd(slot)) for slot in order.slots]
        shards = tuple((rank, fd, Header.read(fd).end) for rank, fd in fds)
        self._tell(Outgoing(order.port, order.copy, shards))
        self._admit()

    def reserve(self) -> None:
        """For all that replicas can ever need, if the other nodes' shards are as large as ours."""
        slots, memory = self._slots, self._memory
        if slots.has_slots_for_replicas or slots.guests.has_failed:
            return
        sizes = [memory.size(own[0]) for own in slots.slots]
        own = [[Slot() for _ in range(_COPIES_FOR_A_SLOW_LINK)] for _ in sizes]
        guests = [[Slot() for _ in range(_COPIES_OF_A_REPLICA * self._count)] for _ in sizes]
        wanted = {
            slot: size
            for size, *groups in zip(sizes, own, guests, strict=True)
            for group in groups
            for slot in group
        }
        if (free := memory.reserve(wanted)) is not None:
            copies = f"{len(wanted) // len(sizes)} more copies of {amount(sum(sizes))}"
            self._fail_for_memory(f"they need {copies}, and {amount(free)} is free")
        else:
            slots.make_slots_for_replicas(own, [slot for group in guests for slot in group])

    def _admit(self) -> None:
        slots, memory = self._slots, self._memory
        for incoming in list(self._waiting):
            ranks, _, sizes = zip(*incoming.shards, strict=True)
            if not (given := slots.guests.accept(incoming.copy, ranks, slots.commit.complete)):
                continue
            self._waiting.remove(incoming)
            self._filling[incoming.link] = given
            self._began[incoming.link] = incoming.copy.step, time.monotonic()
            if (free := memory.reserve(dict(zip(given, sizes, strict=True)))) is not None:
                needed = f"another node's shards take {amount(sum(sizes))}"
                self._fail_for_memory(f"{needed}, and {amount(free)} is free")
                return
            shards = zip(ranks, map(memory.fd, given), sizes, strict=True)
            self._tell(incoming._replace(shards=tuple(shards)))

    def _fail_for_memory(self, problem: str) -> None:
        fix = "give the job more memory, or set --snapshot_replicas 0"
        self._slots.guests.on_problem(f"{problem}; {fix}", lacks_memory=True)

    def _on_line(self, line: bytes) -> None:
        if self._is_stopped:
            return
        with contextlib.suppress(ValueError):  # Something has printed before main() began.
            match message := self._decoder.decode(line):
                case Listening(port):
                    self._slots.guests.on_ready(port)
                case Incoming():
                    self._waiting.append(message)
                    self._admit()
                case Arrived(link):
                    step, began = self._began[link]
                    seconds = time.monotonic() - began
                    self._console.debug(f"replicas of step {step} have come in {seconds:.3f} s")
                    self._slots.guests.on_arrived(self._filling.pop(link))
        self._then()

    def _on_exit(self, code: int, _: object) -> None:
        self._reader.drain()
        size = os.fstat(self._log).st_size
        said = last_words(os.pread(self._log, 4096, max(size - 4096, 0))).last_line
        was_stopped, self._is_stopped = self._is_stopped, True
        self._descriptors.close()
        guests = self._slots.guests
        guests.on_replicator_gone([slot for each in self._filling.values() for slot in each])
        if not was_stopped:
            guests.on_problem(said if code == 1 and said else f"the helper {describe_exit(code)}")
            self._then()

    def _tell(self, message: object) -> None:
        if not self._is_stopped:
            with contextlib.suppress(OSError), open(self._orders, "wb", closefd=False) as out:
                out.write(encode(message) + b"\n")
