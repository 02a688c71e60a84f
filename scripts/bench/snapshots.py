"""How long a save stalls one rank, a load takes in a fresh one, and a node's write to disk takes,
at 1 GB.

A bare copy goes tensor by tensor into memory that is mapped already, or pinned if there is a GPU.
The copy back makes new tensors, as a load must.
"""

from __future__ import annotations

import json
import os
import shutil
import statistics
import time
from pathlib import Path

from measure import Row, Rows, launchers, program, started, until, wall_time

RANK = """
    import json, os, statistics, sys, time, torch, torch.distributed.checkpoint as dcp
    from nodelaunch import snapshot

    count, device = int(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
    each = 10**9 // 4 // count
    state = {f"layer.{n}.weight": torch.full((each,), float(n), device=device)
             for n in range(count)}
    host = [torch.ones_like(t, device="cpu", pin_memory=device == "cuda") for t in state.values()]

    def timed(work):
        began = time.perf_counter()
        result = work()
        device == "cuda" and torch.cuda.synchronize()
        return time.perf_counter() - began, result

    def bare():
        for target, tensor in zip(host, state.values()):
            target.copy_(tensor, non_blocking=True)

    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        first = timed(lambda: snapshot.save(0, state))[0]
        snapshot.save(1, state)
        pairs = [(timed(bare)[0], timed(lambda: snapshot.save(n, state))[0]) for n in range(2, 9)]
        row = dict(zip(("bare copy", "snapshot"), map(statistics.median, zip(*pairs))))
        row["the first snapshot"] = first
        row["torch.save"] = timed(lambda: torch.save(state, "state.pt"))[0]
        for _ in range(2):
            row["async_save"], future = timed(lambda: dcp.async_save(state, checkpoint_id="dcp"))
            future.result()
        json.dump(row, open("save.json", "w"))
        sys.exit(1)
    row = {}
    torch.ones(10**9)  # a virtual machine is slow to supply memory that it has not used lately
    row["bare copy"], copies = timed(lambda: [tensor.to(device, copy=True) for tensor in host])
    row["snapshot"], (step, loaded) = timed(snapshot.load)
    assert step == 8 and all(torch.equal(loaded[name], state[name]) for name in state)
    row["torch.save"] = timed(lambda: torch.load("state.pt"))[0]
    json.dump(row, open("load.json", "w"))
"""

WRITES = """
    import os, signal, torch; from nodelaunch import snapshot
    snapshot.save(1, [torch.rand(10**7 // 4 // int(os.environ["WORLD_SIZE"])) for _ in range(100)])
    signal.pause()  # a rank that exits would take a core from the write
"""


def write_to_disk(ranks: int) -> Row:
    """The agent's time for its helper, from start to exit, against one plain write and fsync."""
    words = [*launchers(ranks)["nodelaunch"], "--snapshot_dir=d", "--log_dir=logs"]
    with started([*words, program("writes.py", WRITES)]):
        until(written_in, interval=0.5)
    seconds, files = written_in(), list(Path("d").glob("step-*/*.pt"))
    data = b"".join(path.read_bytes() for path in files)
    assert len(files) == ranks and len(data) > 10**9
    shutil.rmtree("d")
    shutil.rmtree("logs")
    os.sync()
    began = time.perf_counter()
    with open("plain", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    plain = time.perf_counter() - began
    os.unlink("plain")
    os.sync()
    return {"snapshot": seconds * 1000, "plain write": plain * 1000, "ratio": seconds / plain}


def written_in() -> float:
    lines = (line for path in Path("logs").glob("*/events.jsonl") for line in path.open())
    events = (json.loads(line) for line in lines if line.endswith("\n"))
    return next((float(each["seconds"]) for each in events if each["event"] == "snapshot"), 0.0)


def run(runs: int) -> Rows:
    command = [*launchers(1)["nodelaunch"], "--max_restarts=1", "--no_standby"]
    samples: dict[str, list[dict[str, float]]] = {}
    for count in (1_000, 10_000) * runs:
        wall_time([*command, program("saves.py", RANK), str(count)])
        for kind in ("save", "load"):
            row = json.loads(Path(f"{kind}.json").read_text())
            row = {name: seconds * 1000 for name, seconds in row.items()}
            row["ratio"] = row["snapshot"] / row["bare copy"]
            samples.setdefault(f"{kind}, {count:,} tensors (ms)", []).append(row)
    for ranks in (1, 4) * runs:
        samples.setdefault(f"write, world of {ranks} (ms)", []).append(write_to_disk(ranks))
    return {
        title: {name: statistics.median(row[name] for row in rows) for name in rows[0]}
        for title, rows in sorted(samples.items(), reverse=True)
    }
