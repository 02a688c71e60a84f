"""For how long the ranks of a node that is out of reach may still run.

An agent that hears nothing for a lease stops its ranks by itself. No other node may start those
ranks before then, or two copies of rank 0 could write one checkpoint.
"""

from nodelaunch.config.spec import Spec
from nodelaunch.plan.rendezvous import Rendezvous

_TIME_TO_KILL = 0.5


class Leases:
    def __init__(self, spec: Spec, rendezvous: Rendezvous, now: float, fenced_at: float) -> None:
        self._grace, self._rendezvous = spec.restart_grace, rendezvous
        self.fenced_at = fenced_at  # by when the ranks of every lost node are dead
        self.is_replaceable = False  # any one node is: the job can go on without it
        self._heard: dict[str, tuple[float, bool]] = {}  # when each was, and that at the time
        self._began = now

    @property
    def lease(self) -> float:
        return self._lease(self.is_replaceable)

    def on_heard(self, agent: str, now: float) -> None:
        self._heard[agent] = now, self.is_replaceable

    def on_lost(self, agent: str, is_silent: bool) -> None:
        """It may have heard us for a beat longer than we have heard it."""
        heard_at, is_replaceable = self._heard.get(agent, (self._began, self.is_replaceable))
        lease = self._lease(is_replaceable)
        lives = lease if is_replaceable else lease + self._grace
        if not is_silent:  # it may have seen its link close, and given the ranks time to save
            lives = max(lives, self._grace)
        self.fenced_at = max(
            self.fenced_at, heard_at + self._rendezvous.beat + lives + _TIME_TO_KILL
        )

    def _lease(self, is_replaceable: bool) -> float:
        return self._rendezvous.lost_after if is_replaceable else self._rendezvous.patience
