"""For how long the ranks of a node that is out of reach may still run.

An agent that hears nothing for a lease stops its ranks by itself. No other node may start those
ranks before then, or two copies of rank 0 could write one checkpoint.
"""

from collections.abc import Iterable

from nodelaunch.config.spec import Spec
from nodelaunch.plan.rendezvous import Rendezvous

_TIME_TO_KILL = 0.5


class Leases:
    def __init__(
        self, spec: Spec, rendezvous: Rendezvous, now: float, dead_by: Iterable[tuple[str, float]]
    ) -> None:
        self._grace, self._rendezvous, self._began = spec.restart_grace, rendezvous, now
        self.dead_by = dict(dead_by)  # for each lost agent: by when its ranks are
        self.is_replaceable = False  # the job can go on without any one node
        self._heard: dict[str, tuple[float, bool]] = {}  # when, and is_replaceable at that time

    @property
    def lease(self) -> float:
        return self._lease(self.is_replaceable)

    def are_over(self, now: float) -> bool:
        self.dead_by = {agent: time for agent, time in self.dead_by.items() if time > now}
        return not self.dead_by

    def on_heard(self, agent: str, now: float) -> None:
        self._heard[agent] = now, self.is_replaceable

    def on_stopped(self, agent: str) -> None:
        self.dead_by.pop(agent, None)

    def on_lost(self, agent: str, is_silent: bool) -> None:
        """It may have heard us for a beat longer than we have heard it."""
        heard_at, is_replaceable = self._heard.get(agent, (self._began, self.is_replaceable))
        lease = self._lease(is_replaceable)
        lives = lease if is_replaceable else lease + self._grace
        if not is_silent:  # it may have seen its link close, and given the ranks time to save
            lives = max(lives, self._grace)
        self.dead_by[agent] = heard_at + self._rendezvous.beat + lives + _TIME_TO_KILL

    def _lease(self, is_replaceable: bool) -> float:
        return self._rendezvous.lost_after if is_replaceable else self._rendezvous.patience
