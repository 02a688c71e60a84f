"""`run` on 32 testbed hosts beside a bare pdsh, and its driver's cost for simulated hosts."""

from __future__ import annotations

import base64
import json
import os
import shlex
import time
from pathlib import Path

import psutil
from measure import (
    ENVIRONMENT,
    PYTHON,
    Row,
    Rows,
    interleaved,
    program,
    started,
    testbed,
    wall_time,
)

HOSTS = 32
RUN = [PYTHON, "-m", "nodelaunch", "run"]
# Stands in for ssh and the agent behind it, so that a thousand of them fit on one machine.
SIMULATED = r"""#!/bin/bash
for last; do :; done
say() { echo "@nl@${last##* } . {\"is\":$1}"; }
report() { say "\"report\",\"agent\":\"\",\"serial\":$((++serial)),\"event\":{\"is\":$1}"; }
while read -r line; do
    case $line in
        '{"is":"setup"'*) say '"hello","versions":"","hostname":"h","gpus":[]' ;;
        *'{"is":"masterasked"'*) say '"master","port":1,"addresses":["192.0.2.1"]' ;;
        '{"is":"planasked"'*) say '"planned","size":8' ;;
        '{"is":"go"'*) report "\"joined\",\"host\":\"h\",\"limits\":[$HOSTS,$HOSTS,1,0]"
            report '"ready","attempt":0' ;;
        *'{"is":"start"'*) report '"started","attempt":0'; ((started++)) || echo >>going ;;
        *'{"is":"heartbeat"'*) report '"beat"' ;;
        *'{"is":"stop"'*) report '"exited"'; exit ;;
    esac
done
"""


def driver_cost(hosts: int) -> Row:
    Path("going").write_text("")
    env = {**ENVIRONMENT, "PATH": f"{os.getcwd()}:{os.environ['PATH']}", "HOSTS": str(hosts)}
    with started([*RUN, f"--host=n[1-{hosts}]:8", "no.py"], env=env) as job:
        while Path("going").stat().st_size < hosts:
            time.sleep(0.1)
        front = psutil.Process(job.pid)
        (driver,) = front.children()
        starting = sum(driver.cpu_times()[:2])
        time.sleep(5)
        return {
            "CPU to start (ms a host)": 1000 * starting / hosts,
            "CPU while running (%)": 20 * (sum(driver.cpu_times()[:2]) - starting),
            "resident memory (MiB)": sum(p.memory_info().rss for p in (front, driver)) / 2**20,
        }


def run(runs: int) -> Rows:
    script, names = os.path.abspath(program("no.py", "")), f"node[1-{HOSTS}]"
    world = json.dumps({f"node{n}": [0] for n in range(1, HOSTS + 1)}).encode()
    agent = [PYTHON, "-m", "nodelaunch", f"--world_info={base64.urlsafe_b64encode(world).decode()}"]
    agent += ["--node_rank=%n", "--master_addr=node1", script]
    with testbed(HOSTS) as bed:
        commands = {
            "nodelaunch run": [bed, "on", "login", *RUN, f"--host={names}:1", script],
            "bare pdsh": [bed, "on", "login", "pdsh", "-SR", "ssh", "-w", names, shlex.join(agent)],
        }
        title = f"{HOSTS} hosts, start to exit (s)"
        rows = interleaved(runs, commands, lambda command: {title: wall_time(command)})
    Path(program("ssh", SIMULATED)).chmod(0o755)
    return rows | {
        f"driver, {hosts:,} simulated hosts": driver_cost(hosts) for hosts in (100, 1000)
    }
