"""`report` on a million events, beside json.loads on each of their lines.

Both jobs have 1,000 nodes. One has a job record of 500 attempts. The other has only run records,
as the first release wrote them, of 56 attempts with 8 ranks a node.
"""

from __future__ import annotations

import json
import statistics
import subprocess
from pathlib import Path

from measure import ENVIRONMENT, PYTHON, ROOT, Rows

HOSTS = [f"gpu{n:04}" for n in range(1000)]
CAUSE = {"kind": "rank", "status": 1, "summary": "it failed", "time": 0, "error": "a line\n" * 40}
PARSE = "import glob, json, sys; [all(map(json.loads, open(p))) for p in glob.glob(sys.argv[1])]"
PEAK = """
import resource, subprocess, sys, time
began = time.monotonic()
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.monotonic() - began, peak, file=sys.stderr)
"""


def line(event: str, when: float, **fields: object) -> str:
    return json.dumps({"version": 1, "event": event, "time": 1.8e9 + when, **fields}) + "\n"


def write_job_record(folder: Path) -> int:
    folder.mkdir()
    with (folder / "job.jsonl").open("w") as file:
        file.write(line("start", 0, job="1", name="train.py"))
        for number in range(500):
            began, cause = number * 2000, CAUSE | {"host": HOSTS[number]}
            work = {"basis": "step", "began": 1.8e9 + began + 1, "moved": 0, "stepped": 0}
            work |= {"first_step": None, "step": None}
            file.write(line("attempt", began, attempt=number, hosts=HOSTS))
            file.writelines(line("progress", began + n, work=work) for n in range(1998))
            ends = dict.fromkeys(("stalled", "noticed"), 1.8e9 + began + 1998)
            file.write(line("attempt_end", began + 1999, cause=cause, work=work, **ends))
    return 500


def write_run_records(folder: Path) -> int:
    sample = (ROOT / "tests/released/run-1/events.jsonl").read_text().splitlines(keepends=True)
    rank = json.loads(sample[0])["ranks"][0]
    for host in HOSTS:
        (node := folder / f"1_{host}-00000000").mkdir(parents=True)
        with (node / "events.jsonl").open("w") as file:
            for number in range(56):
                file.write(
                    line("plan", number * 99, attempt=number, ranks=[rank | {"host": host}] * 8)
                )
                file.write(sample[1] * 8 + sample[2] * 8)
                cause = CAUSE | {"time": 1.8e9 + number * 99 + 90}
                file.write(line("end", number * 99 + 91, status=1, cause=cause))
    return 56


def timed(*command: str) -> tuple[float, float, bytes]:
    """Through a small parent, as a process's peak memory starts at its parent's."""
    words = [PYTHON, "-c", PEAK, PYTHON, *command]
    done = subprocess.run(words, env=ENVIRONMENT, capture_output=True, check=True)
    took, kibibytes = map(float, done.stderr.split())
    return took, kibibytes / 1024, done.stdout


def run(runs: int) -> Rows:
    rows: Rows = {}
    for name, write, files in (("job", write_job_record, "*"), ("run", write_run_records, "*/*")):
        attempts, samples = write(Path(name)), []
        for _ in range(runs):
            took, memory, output = timed(
                "-m", "nodelaunch", "report", name, "--json", "--html=page"
            )
            assert len(json.loads(output)["attempts"]) == attempts
            samples.append((took, memory, timed("-c", PARSE, f"{name}/{files}")[0]))
        columns = ("report (s)", "its memory (MiB)", "json.loads (s)")
        rows[f"{name} records"] = dict(
            zip(columns, map(statistics.median, zip(*samples, strict=True)), strict=True)
        )
    return rows
