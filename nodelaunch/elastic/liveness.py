"""Which nodes have stopped beating. Each node watches the next one in a ring."""

from __future__ import annotations

from collections.abc import Callable, Sequence


class Liveness:
    """Silence is counted in our own beats, not in seconds. So if we or the store stand still, as
    on a loaded machine, nobody else is blamed for it.
    """

    def __init__(self, own: str, patience: int) -> None:
        self._own, self._patience = own, patience
        self._seen: dict[str, tuple[int, int]] = {}  # its counter, and the beats it has missed

    def lost(self, ring: Sequence[str], counter_of: Callable[[str], int]) -> list[str]:
        """Call it once a beat."""
        place = ring.index(self._own)
        others = [*ring[place + 1 :], *ring[:place]]
        # Whatever silenced our neighbour may have silenced the node that it was watching.
        suspicious = any(missed > 1 for _, missed in self._seen.values())
        seen = {}
        for id in others if suspicious else others[:1]:
            counter, (last, missed) = counter_of(id), self._seen.get(id, (-1, 0))
            seen[id] = (counter, missed + 1 if counter == last else 0)
        self._seen = seen
        return [id for id, (_, missed) in seen.items() if missed >= self._patience]
