"""nodelaunch submit: a job on Slurm."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

from nodelaunch.cli.jobs import as_json, follow
from nodelaunch.cli.parsing import parse_as_typed
from nodelaunch.jobs.entries import entries_of
from nodelaunch.jobs.states import look
from nodelaunch.jobs.submitting import complete, script_if_dry, submit_job
from nodelaunch.spec.commandflags import SubmitSpec
from nodelaunch.spec.envfile import match_patterns
from nodelaunch.system.defaults import tell_origins

HELP = """
usage: nodelaunch submit [FLAGS] SCRIPT [ARGS...]
       nodelaunch submit [FLAGS] JOB.toml

Write a job folder with an sbatch script, and submit it. One agent runs on each node.

  nodelaunch submit --nodes 2 --gpus_per_node 8 --time 4:00:00 train.py --lr 3e-4
  nodelaunch submit --nodes 8 --gpus_per_node 8 --requeue 20 --max_restarts 5 train.py
  nodelaunch submit --script_only --container image.sif train.py
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    spec, roles = complete(parse_as_typed(SubmitSpec, argv), environ)
    tell_origins(spec)
    for pattern, _ in spec.env:
        if not match_patterns([(pattern, None)], environ):
            print(f"nodelaunch: warning: --env {pattern} matches no variable", file=sys.stderr)
    if script := script_if_dry(spec, roles, environ):
        print(script, end="")
        return 0
    record = submit_job(spec, roles, environ)
    if spec.json:
        print(as_json(look(entries_of(record), environ)))
        return 0
    log = f"{record.folder}/output{'-*' if record.tasks else ''}.log"
    print(f"submitted job {record.id}; its output will be in {log}", flush=True)
    return follow(entries_of(record), environ) if spec.wait else 0
