"""snapshot.State with FSDP2 and Adam on two hosts and a spare, at 1 GB a node: the stall of a save,
the way of a replica, and the restoring of a lost node. Needs root, and 18 GB of memory.

A bare copy goes tensor by tensor into memory that is mapped already. A bare transfer is one TCP
stream between such memory: in both directions at once beside a replica, and in one beside a
restoration. Always one run, with the median of five saves.
"""

from __future__ import annotations

import json
import re
import shutil
import statistics
import subprocess
from pathlib import Path

from measure import PYTHON, Row, Rows, forget, program, started, testbed, until, wall_time

RANK = """
    import json, os, socket, statistics, sys, threading, time, torch, torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from nodelaunch import snapshot

    dist.init_process_group("gloo")
    rank, weights = dist.get_rank(), int(sys.argv[-1]) // 4  # Adam has three tensors for each.
    columns = 10**9 // 12 // weights // 64
    with torch.device("meta"):
        def block():
            return torch.nn.Sequential(*(torch.nn.Linear(columns, 128, False) for _ in range(10)))
        model = torch.nn.Sequential(*(block() for _ in range(weights // 10)))
    fully_shard(model).to_empty(device="cpu")
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.detach().zero_()
    state = snapshot.State(model=model, optimizer=optimizer)

    def timed(work):
        dist.barrier()
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def local_tensors():
        found = [t for p in model.parameters() for t in (p, *optimizer.state[p].values())]
        return [getattr(t, "_local_tensor", t).detach() for t in found]

    def for_dcp():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    def report(name, row):
        dist.all_gather_object(rows := [None] * 2, row)
        if rank == 0:
            json.dump({key: max(r[key] for r in rows) for key in row}, open(f"{name}.new", "w"))
            os.rename(f"{name}.new", f"{name}.json")

    if os.path.exists("save.json"):
        row = {"restore": timed(state.restore)}
        assert all(tensor.eq(1 + rank).all() for tensor in local_tensors()[:400])
        def load():
            dcp.load(loaded := for_dcp(), checkpoint_id="dcp")
            parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
            set_state_dict(model, optimizer, **parts)
        optimizer.state.clear()
        report("restore", row | {"dcp.load": timed(load)})
        sys.exit()

    state.restore()
    for p in model.parameters():
        moments = {name: torch.empty_like(p) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[p] = {"step": torch.zeros(()), **moments}
    tensors = [tensor.fill_(1 + rank) for tensor in local_tensors()]
    spare = torch.ones(sum(tensor.numel() for tensor in tensors))
    copies = [c.view(t.shape) for c, t in zip(spare.split([t.numel() for t in tensors]), tensors)]

    def bare_copy():
        for copy, tensor in zip(copies, tensors):
            copy.copy_(tensor)

    stalls = []
    for step in range(1, 8):
        stalls.append((timed(bare_copy), timed(lambda: state.save(step, force=True))))
        while open("log").read().count(f"replicas of step {step} ") < 2:
            time.sleep(0.2)
    row = dict(zip(("bare copy", "save"), map(statistics.median, zip(*stalls[2:]))))

    listener = socket.create_server(("", 7777)) if rank == 0 else None
    dist.barrier()
    address = (os.environ["MASTER_ADDR"], 7777)
    link = listener.accept()[0] if listener else socket.create_connection(address)
    data = memoryview(spare.numpy()).cast("B")
    def send(): link.sendall(data)
    def receive(): assert link.recv_into(data, 0, socket.MSG_WAITALL) == len(data)
    def both():
        (sender := threading.Thread(target=send)).start()
        receive(), sender.join()
    row["both ways"] = statistics.median(timed(both) for _ in range(3))
    row["one way"] = statistics.median(timed(receive if rank else send) for _ in range(3))
    del data, copies, spare
    futures = []
    row["async_save"] = timed(lambda: futures.append(dcp.async_save(for_dcp(), checkpoint_id="dcp")))
    futures[0].result()
    report("save", row)
    time.sleep(600)
"""  # noqa: E501


def trial(tensors: int, rate: str) -> Rows:
    forget("*.json")
    shutil.rmtree("dcp", ignore_errors=True)
    with testbed(3) as bed, open("log", "w") as log:
        for host in ("node1", "node2", "node3") if rate else ():
            limit = ["root", "tbf", "rate", rate, "burst", "2m", "latency", "20ms"]
            wall_time([bed, "on", host, "tc", "qdisc", "add", "dev", "eth0", *limit])
        flags = ["--host=node[1-3]", "--nnodes=2", "--nproc=1", "--max_restarts=1", "--no_standby"]
        flags += ["--log_level=debug", "--rdzv_conf=keep_alive_max_attempt=10"]
        flags += ["--env=OMP_NUM_THREADS=1"]  # The hosts share their cores.
        command = [bed, "on", "login", PYTHON, "-m", "nodelaunch", "run", *flags]
        words = [*command, program("sharded_job.py", RANK), str(tensors)]
        with started(words, stdout=log, stderr=subprocess.STDOUT) as job:
            until(lambda: Path("save.json").exists() or job.poll() is not None, interval=0.5)
            wall_time([bed, "crash", "node2"])
            job.wait()
    said = Path("log").read_text()
    assert job.returncode == 0 and "step 7, from a partner" in said, said[-3000:]
    seconds: Row = {}
    for name in ("save", "restore"):
        seconds |= json.loads(Path(f"{name}.json").read_text())
    arrivals = re.findall(r"replicas of step [3-7] have come in ([\d.]+) s", said)
    seconds["replica"] = statistics.median(map(float, arrivals))

    def row(ours: str, bare: str, dcp: str = "") -> Row:
        found = {"nodelaunch": seconds[ours] * 1000, "bare": seconds[bare] * 1000}
        found["ratio"] = seconds[ours] / seconds[bare]
        return found | ({"DCP": seconds[dcp] * 1000} if dcp else {})

    case = f"{tensors:,} tensors, {rate or 'no limit'} (ms)"
    return {
        f"a save, {case}": row("save", "bare copy", "async_save"),
        f"a replica, {case}": row("replica", "both ways"),
        f"a lost node, {case}": row("restore", "one way", "dcp.load"),
    }


def run(runs: int) -> Rows:
    return trial(1_000, "") | trial(10_000, "") | trial(1_000, "3gbit")
