"""How long a peer has been silent, and how long a silent node's ranks may still be running."""

from __future__ import annotations

from collections.abc import Iterable

from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import Rendezvous

_TIME_TO_KILL = 0.5


class Silence:
    """The one way in which silence is counted: by the coordinator of its agents, by an agent of
    its coordinator or driver, and by the candidates in an election.

    A long gap between two counts means that the counting process itself was paused, as by Ctrl-Z
    or a frozen store. The peer is not to blame for that, so a gap counts for two beats at most.
    """

    def __init__(self, beat: float, now: float) -> None:
        self._longest_gap = 2 * beat
        self.reset(now)

    def reset(self, heard_at: float) -> None:
        self.seconds, self._counted_at = 0.0, heard_at

    def count(self, now: float) -> float:
        """Call it at least once a beat. Returns the seconds of silence."""
        self.seconds += min(now - self._counted_at, self._longest_gap)
        self._counted_at = now
        return self.seconds


class Leases:
    """The coordinator's side of fencing. `Lifecycle.is_cut_off` is the agent's.

    An agent that hears nothing for the length of a lease stops its ranks by itself. No other node
    may start those ranks before then, or two copies of rank 0 could write the same checkpoint.
    """

    def __init__(
        self, spec: Spec, rendezvous: Rendezvous, now: float, dead_by: Iterable[tuple[str, float]]
    ) -> None:
        self._grace, self._rendezvous, self._began = spec.restart_grace, rendezvous, now
        self.dead_by = dict(dead_by)  # For each lost agent, the time by which its ranks are dead.
        self.is_replaceable = False  # Whether the job could go on without any one of its nodes.
        # For each agent: when it was last heard, and what `is_replaceable` was at that time.
        self._heard: dict[str, tuple[float, bool]] = {}

    @property
    def lease(self) -> float:
        return self._lease(self.is_replaceable)

    def are_over(self, now: float) -> bool:
        """Whether the ranks of every lost agent are surely dead."""
        self.dead_by = {agent: time for agent, time in self.dead_by.items() if time > now}
        return not self.dead_by

    def on_heard(self, agent: str, now: float) -> None:
        self._heard[agent] = now, self.is_replaceable

    def on_stopped(self, agent: str) -> None:
        self.dead_by.pop(agent, None)

    def on_lost(self, agent: str, is_silent: bool) -> None:
        """`is_silent` is false if the agent's connection has closed."""
        heard_at, is_replaceable = self._heard.get(agent, (self._began, self.is_replaceable))
        lease = self._lease(is_replaceable)
        lives_for = lease if is_replaceable else lease + self._grace
        if not is_silent:  # The agent may have seen the link close, and let its ranks save.
            lives_for = max(lives_for, self._grace)
        # The agent may have heard the coordinator for one beat longer than the other way round.
        self.dead_by[agent] = heard_at + self._rendezvous.beat + lives_for + _TIME_TO_KILL

    def _lease(self, is_replaceable: bool) -> float:
        rendezvous = self._rendezvous
        return rendezvous.lost_after if is_replaceable else rendezvous.required_node_timeout
