"""The share of the time that State.save takes, first saves included, against --snapshot_overhead.
The steps only sleep, so two jobs run at once. Always one run.
"""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import Row, Rows, launchers, program, wall_time

SECONDS = 100
RANK = """
    import json, sys, time, torch; from nodelaunch import snapshot
    megabytes, seconds = map(int, sys.argv[1:])
    layers = (torch.nn.Linear(500, 500, False) for _ in range(megabytes))
    state = snapshot.State(model=torch.nn.Sequential(*layers))
    step, stall, saves, began = state.restore(), 0, 0, time.perf_counter()
    while True:  # It ends just before a save, so that every save has had its interval.
        time.sleep(0.05)
        before = time.perf_counter()
        has_saved = state.save(step := step + 1)
        if has_saved and before - began > seconds:
            break
        stall, saves = stall + time.perf_counter() - before, saves + has_saved
    row = {"measured (%)": 100 * stall / (before - began), "saves": saves, "steps": step}
    json.dump(row, open(f"paced-{megabytes}.json", "w"))
"""


def run(runs: int) -> Rows:
    script = program("paced.py", RANK)

    def trial(megabytes: int, percent: int) -> Row:
        flags = [f"--snapshot_overhead={percent}", script, str(megabytes), str(SECONDS)]
        wall_time([*launchers(1)["nodelaunch"], *flags])
        row: Row = json.loads(Path(f"paced-{megabytes}.json").read_text())
        assert 5 < row["saves"] < row["steps"]
        return {"budget (%)": percent, **row}

    with ThreadPoolExecutor(2) as pool:
        small, large = pool.map(trial, (100, 1000), (2, 10))
    return {"100 MB": small, "1 GB": large}
