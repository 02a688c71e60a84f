"""Stands in the coordinator's place in a driver whose job is coordinated at a store, so that other
agents can join it. It passes on the user's wishes, and decides nothing.
"""

from __future__ import annotations

from collections.abc import Collection

from nodelaunch.control.hangs import Inquiry
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.protocol import commands as do
from nodelaunch.protocol import events as on
from nodelaunch.protocol.cause import Cause
from nodelaunch.report.hang import describe_ranks


class Observer:
    def __init__(self, agents: Collection[str], lost_timeout: float, beat: float) -> None:
        self.finish: do.Finish | None = None
        self._silence, self._limit, self._beat = dict.fromkeys(agents, 0.0), lost_timeout, beat
        self._inquiry: Inquiry | None = None
        self._cause: Cause | None = None  # for want of a verdict

    @property
    def is_over(self) -> bool:
        return not self._silence

    def handle(self, event: on.Event, now: float) -> list[do.Decision]:
        command: do.Command | None = None
        match event:
            case on.Report(agent, _, on.Exited(cause, is_agreed)):
                self._silence.pop(agent, None)
                self._cause = self._cause or cause
                if is_agreed and not self.finish:  # also for those that have not yet joined
                    command = self.finish = do.Finish(cause)
            case on.Report(agent, _, on.Collected(_, stacks)) if self._inquiry:
                self._inquiry.answer(agent, stacks)
            case on.Report(agent) | on.Heard(agent) if agent in self._silence:
                self._silence[agent] = 0
            case on.Tick():
                longer = {agent: silence + self._beat for agent, silence in self._silence.items()}
                self._silence = {
                    a: silence for a, silence in longer.items() if silence <= self._limit
                }
            case on.LinkLost(agent):
                self._silence.pop(agent, None)
            case on.StopAsked(cause, signal):
                self._cause, command = cause, do.Stop(cause, True, signal)
            case on.SignalAsked(signal):
                command = do.Signal(signal)
            case on.StacksAsked():
                self._inquiry = Inquiry(int(now * 1000), self._silence, now)
                command = do.Collect(self._inquiry.number)
        decisions: list[do.Decision] = [do.Order("", 0, 0, 0, command)] if command else []
        if self._inquiry and self._inquiry.is_over(now):
            decisions.append(do.Stacks(describe_ranks(self._inquiry.stacks)))
            self._inquiry = None
        if self.is_over and not self.finish:
            self.finish = do.Finish(
                self._cause or Cause.now("launch", LAUNCH_FAILED, "every host is lost")
            )
        return decisions
