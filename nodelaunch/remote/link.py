"""A running agent's tie to its driver: reports go up, and orders come down."""

from __future__ import annotations

import functools
import json
import signal
from collections.abc import Sequence

from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.node.audience import Audience
from nodelaunch.node.channel import Inbox, LineReader
from nodelaunch.node.node import Node
from nodelaunch.node.output.screen import Screen
from nodelaunch.node.rounds import Rounds
from nodelaunch.node.watchdog import ProgressNews
from nodelaunch.plan.ranks import Plan
from nodelaunch.remote.frames import frame_message, frame_output
from nodelaunch.report.outcome import Cause, Outcome
from nodelaunch.report.secrets import redact, redact_fields
from nodelaunch.report.text import describe_attempts, describe_survivors, fates


def beat_interval(lost_timeout: float) -> float:
    return min(1.0, lost_timeout / 5)


class Link(Audience):
    shows_settings = False  # under `run`, no variable's value is logged

    def __init__(
        self,
        node: Node,
        rounds: Rounds,
        token: str,
        inbox: Inbox,
        lost_timeout: float,
        terminal: Sequence[int] | None,
    ) -> None:
        super().__init__(node)
        self._rounds, self._token, self._lost_timeout = rounds, token, lost_timeout
        self._silence, self._progress = 0.0, ProgressNews(node)
        rounds.has_peers |= node.job.world.nodes > 1
        console, self._outlet = node.console, node.console.out.outlet
        console.out, console.err = (
            Screen(self._outlet, False, functools.partial(frame_output, token, n)) for n in (1, 2)
        )
        console.stderr_size = terminal
        console.divert = lambda level, text: self._send("say", level=level, text=text)
        self._outlet.on_gone = self._lose_driver
        LineReader(node.loop, inbox.fd, self._on_line, self._lose_driver, unread=inbox.unread)
        self._beat()

    def starting(self, plan: Plan, is_first: bool) -> None:
        self._send("starting", attempt=plan.attempt.number)
        super().starting(plan, is_first)

    def hung(self, cause: Cause) -> None:
        # The driver adds every host's stacks, and says it back.
        self._send("hung", attempt=self._node.attempt, cause=cause)

    def ending(self, cause: Cause | None) -> None:
        self._send("ending", attempt=self._node.attempt, cause=cause)

    def ended(self, outcome: Outcome) -> None:
        environ = self._node.machine.environ
        told = fates(outcome.ranks, outcome.cause).items()
        self._send("ended", fates={redact(fate, environ): ranks for fate, ranks in told})
        if outcome.survivors:
            self._node.console.error(describe_survivors(outcome.survivors))

    def finished(self, cause: Cause | None, rounds: Rounds, attempts: Sequence[Outcome]) -> None:
        history = describe_attempts(attempts) if len(attempts) > 1 else ""
        self._send(
            "result", cause=cause, verdict=rounds.verdict, history=history, agreed=rounds.agreed
        )

    def _send(self, kind: str, **fields: object) -> None:
        safe = redact_fields(fields, self._node.machine.environ) if kind != "ping" else fields
        assert isinstance(safe, dict)
        self._outlet.write(frame_message(self._token, {"is": kind, **safe}))

    def _beat(self) -> None:
        node, interval = self._node, beat_interval(self._lost_timeout)
        node.loop.after(interval, self._beat)
        self._silence += interval  # counted in beats, so that our own pause is not held against it
        if self._silence > self._lost_timeout:
            self._lose_driver()
        # The news of other hosts' progress comes through the driver, and a stalled reader holds
        # their ranks up. Neither is a hang.
        if self._outlet.full or self._silence > 1.5 * interval:
            node.excuse_silence_elsewhere(3 * interval)  # also for the beats until we noticed
        if (progressed := self._progress.take()) is not None or not self._outlet.backlog:
            self._send("ping", progressed=progressed)

    def _lose_driver(self) -> None:
        why = f"{self._node.job.world.host} has lost its driver"
        self._node.orders.end_job(Cause.now("launch", LAUNCH_FAILED, why))

    def _on_line(self, line: bytes) -> None:
        node = self._node
        try:
            message = json.loads(line)
        except ValueError:  # cut short, by a driver that died
            return
        self._silence, kind = 0, message["is"]
        cause = Cause.from_json(message.get("cause"))
        if message.get("to", self._token) != self._token:
            return
        if kind == "ping":
            node.hear_of_progress(message["progressed"])
        elif kind == "signal":
            node.orders.obey(signal.Signals(message["signal"]))
        elif kind == "hold":
            self._outlet.hold(message["on"])
        elif kind == "stacks":
            node.take_stacks(lambda stacks: self._send("stacks", stacks=stacks))
        elif kind == "hung" and cause and message["attempt"] == node.attempt:
            node.end_attempt(cause)
        elif kind == "interrupt":
            self._rounds.interruption = self._rounds.interruption or cause
        elif kind == "stop" and cause:
            node.orders.end_job(cause, message["signal"])
