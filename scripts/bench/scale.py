"""The cost of each no-op rank, start to exit, as their number grows."""

from __future__ import annotations

from measure import Rows, interleaved, launchers, program, wall_time


def run(runs: int) -> Rows:
    rows: Rows = {}
    for ranks in (8, 64, 512):
        plain = [*launchers(ranks)["nodelaunch"], program("no.py", "")]
        commands = {"nodelaunch": plain, "with --preload": [*plain[:-1], "--preload=os", "no.py"]}
        (row,) = interleaved(runs, commands, lambda command: {"": wall_time(command)}).values()
        rows[f"{ranks} ranks (ms a rank)"] = {name: 1000 * s / ranks for name, s in row.items()}
    return rows
