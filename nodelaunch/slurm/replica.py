"""Prepares one replica of a role, and then becomes its command.

It runs as a rank's script, maybe in a container, so it imports nothing of nodelaunch.
Replicas learn each other's addresses through files in the job's folder.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import time
from typing import Any


def claim_port() -> int:
    """A free port, with the launcher's lock on it (see system/network.py) kept across the exec."""
    for port in range(30_000 + os.getpid() % 2_000, 32_768):
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0nodelaunch-port-{port}")
            with socket.socket() as probe:
                probe.bind(("", port))
        except OSError:
            lock.close()
        else:
            os.set_inheritable(lock.detach(), True)
            return port
    sys.exit("nodelaunch: no port is free for this replica")


def await_replica(path: str) -> str:
    while True:
        try:
            with open(path) as file:
                address = file.read()
            host, port = address.rsplit(":", 1)
            socket.create_connection((host, int(port)), timeout=5).close()
            return address
        except OSError:
            time.sleep(0.2)


def main(role: dict[str, Any], command: list[str]) -> None:
    env, index, port = os.environ, int(os.environ["RANK"]), claim_port()
    folder = f"{env['NODELAUNCH_RESULT_FOLDER']}/addresses"
    # The job's SIGTERM may have come before this step began. The agent then gets it from here.
    if os.path.exists(f"{os.path.dirname(folder)}/ended"):
        if (agent := os.getppid()) > 1:
            os.kill(agent, signal.SIGTERM)
        signal.pause()
    os.makedirs(folder, exist_ok=True)
    own = f"{folder}/{role['name']}.{index}"
    with open(f"{own}.new", "w") as file:
        file.write(f"{socket.gethostname()}:{port}")
    os.replace(f"{own}.new", own)

    # Every role's step sees all of the node's GPUs, and each replica keeps its own.
    first = role["first_gpu"] + int(env["LOCAL_RANK"]) * role["gpus"]
    visible = env.get("CUDA_VISIBLE_DEVICES")
    ids = visible.split(",") if visible else [str(n) for n in range(first + role["gpus"])]
    if len(ids) < first + role["gpus"]:
        sys.exit(f"nodelaunch: the roles need {first + role['gpus']} GPUs here, not {len(ids)}")
    for name in {"CUDA_VISIBLE_DEVICES", *({"HIP_VISIBLE_DEVICES"} & env.keys())}:
        env[name] = ",".join(ids[first : first + role["gpus"]])
    env["NODELAUNCH_DEVICES"] = ",".join(map(str, range(role["gpus"])))
    if role["gpus"]:
        env["LOCAL_RANK"] = "0"
    fields = {"replica": index, "port": port, "seed": role["seed"] + index}
    for name, value in fields.items():
        env[f"NODELAUNCH_{name.upper()}"] = str(value)
        command = [word.replace(f"${{{name}}}", str(value)) for word in command]
    env.update(role["env"])
    for other, replicas in role["after"].items():
        print(f"waiting for {other} to accept connections", file=sys.stderr)
        addresses = [await_replica(f"{folder}/{other}.{n}") for n in range(replicas)]
        env[f"NODELAUNCH_{other.upper()}_ADDRS"] = ",".join(addresses)
    open(f"{folder}/{role['name']}.started", "w").close()

    if command[0] == "python":  # "python" means the interpreter that submitted the job.
        command[:1] = [sys.executable, "-u"]
    # Python ignores these at its start, and exec would keep that.
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"nodelaunch: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
