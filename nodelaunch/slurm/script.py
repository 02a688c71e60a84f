"""Renders the sbatch script. A pure function: user text goes in as text, and stays so."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Sequence

from nodelaunch.slurm.steps import DOCKER_FUNCTION, Site, role_step, runtime_of, training_step
from nodelaunch.spec.commandflags import SubmitSpec
from nodelaunch.spec.jobfile import Role
from nodelaunch.spec.values import is_one_line
from nodelaunch.spec.variables import (
    BATCH_LIMITS,
    JOB_FOLDER,
    JOB_IDENTITY,
    JOB_LOG,
    RESULT_FOLDER,
    WARNING_TIME,
    WARNING_VARIABLE,
)

_AS_GIVEN = ("partition", "account", "qos", "time", "constraint", "nodelist", "exclude")
_PREAMBLE = """\
# Written by nodelaunch submit. Quoted text is meant literally, and traps call functions.
# shellcheck disable=SC1003,SC1110,SC1111,SC1112,SC2016,SC2026,SC2034,SC2088,SC2317
"""
# These also run outside the script, in `requeue_command`.
_REQUEUE_FUNCTIONS = """\
record() { # EVENT FIELDS
    printf -v nl_event '{"version": 1, "event": "%s", "time": %s, %s}' "$1" "$(date +%s.%6N)" "$2"
    echo "$nl_event" >>"$nl_results/job.jsonl"
}
could_start() { sbatch --test-only "$@" "$nl_folder/job.sbatch" &>/dev/null; }
exclude_bad_nodes() { # Slurm takes this only for a job that is back in the queue
    local nodes=("$nl_results"/excluded/*) before IFS=,
    [[ -e ${nodes[0]} ]] && before=$(squeue --noheader --jobs="$nl_job" --format=%x) || return 0
    before=$(scontrol show hostnames "${before:+$before,}${nodes[*]##*/}" | sort -u | paste -sd,)
    if could_start && ! could_start --exclude="$before"; then
        echo "nodelaunch: $before cannot be excluded: too few nodes would be left" >&2
    else
        scontrol update JobId="$nl_job" ExcNodeList="$before" 2>/dev/null
    fi
}
requeue() { # REASON
    [[ ! -e $nl_results/stopped ]] || return 1 # by nodelaunch stop
    echo "nodelaunch: returning to the queue" >&2
    trap '' TERM # the requeue sends it to every process
    scontrol requeue "$nl_job" || return 1
    record requeued "\\"reason\\": \\"$1\\""
    exclude_bad_nodes || true
}
"""
_BEGIN = """\
nl_results=$nl_folder${SLURM_ARRAY_TASK_ID:+/task-$SLURM_ARRAY_TASK_ID}
# The last task of an array has the array's own id, which would name all of its tasks.
nl_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
mkdir -p "$nl_results" && chmod go-w "$nl_results"
nl_log=$nl_folder/output${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}.log
# What the run before a requeue has left.
rm -rf "$nl_results"/{status,verdict,warned,requeue,released,ended,addresses,rendezvous,result-*}
finish() { echo "$1" >"$nl_results/status.new" && mv "$nl_results"/status{.new,}; exit "$1"; }
fail() { # STATUS CAUSE, with no quotes in CAUSE
    local cause
    echo "nodelaunch: $2" >&2
    printf -v cause '{"kind":"launch","status":%d,"summary":"%s","time":%(%s)T}' "$1" "$2" -1
    echo "{\\"version\\":1,\\"cause\\":$cause}" >"$nl_results/result-0-script.json"
    record end "$(printf '"summary": "%s", "status": %d, "cause": %s, "job": "%s", "name": %s' \\
        "$2" "$1" "$cause" "$nl_job" "$nl_name")"
    [[ ! $nl_on_event ]] || timeout -s KILL "$nl_on_event_limit" sh -c "$nl_on_event" <<<"$nl_event"
    finish "$1"
}
[[ -e $nl_results/job.jsonl ]] || cp "$nl_folder/job.jsonl" "$nl_results" 2>/dev/null
record allocated "\\"requeues\\": ${SLURM_RESTART_COUNT:-0}"
mkdir -m 700 "$nl_results/rendezvous"
"""
_SIGNALS = """\
# Slurm would give the warning to every process of a step, and it would kill DataLoader workers.
# So it travels as SIGWINCH (28), which they ignore, and each agent passes it to its ranks alone.
nl_cancelled='' nl_steps=()
warn() {
    touch "$nl_results/warned" # for agents that have not started yet
    ((${#nl_steps[@]} == 0)) || scancel --signal=28 "$nl_job"
}
"""
_STEPS = """\
step() { # NAME COMMAND...
    (
        trap : TERM
        "${@:2}"
        echo "$? $1" >>"$nl_results/ended"
    ) &
    nl_steps+=($!)
}
running() { jobs -rp | grep -qxF "$(printf '%s\\n' "${nl_steps[@]}")"; }
trap 'kill -KILL "${nl_steps[@]}"' URG # the job is over, and srun only waits for a lost node
trap 'nl_cancelled=1' TERM # or Slurm is requeueing the job itself
"""
_END = """\
while [[ ! -s $nl_results/ended ]] && running; do wait -n; done
# One step's end stops the rest. Not again within the grace: Docker gives up at the third SIGTERM.
nl_again=0
while running; do
    if ((SECONDS >= nl_again)); then
        scancel --signal=TERM "$nl_job" 2>/dev/null
        nl_again=$((SECONDS + nl_grace + 5))
    fi
    sleep 0.2
done
read -r nl_status nl_role 2>/dev/null <"$nl_results/ended" || nl_status=125
# srun gives the largest status, and 1 after any OOM kill, even when the job recovered.
[[ $nl_status == 0 || ! -s $nl_results/verdict ]] || nl_status=$(<"$nl_results/verdict")
rm -rf "$nl_results/rendezvous"
if [[ ! $nl_cancelled && -s $nl_results/requeue ]] && requeue "$(<"$nl_results/requeue")"; then
    exit "$nl_status"
fi
exclude_bad_nodes # if Slurm is requeueing the job
"""
_AFTER_ROLES = """\
echo "nodelaunch: role $nl_role has ended with status $nl_status, and the job with it" >&2
"""
_FINISH = """\
finish "$nl_status"
"""


def job_name(spec: SubmitSpec) -> str:
    return spec.name or "".join(filter(is_one_line, os.path.basename(spec.words[0]))) or "job"


def mark_of(folder: str) -> str:
    """The job's comment, by which its row in squeue is known to be ours."""
    return f"nodelaunch:{os.path.basename(folder)}"


def render(
    spec: SubmitSpec, site: Site, roles: Sequence[Role] = (), has_folder: bool = True
) -> str:
    """`has_folder` says that the job's folder will exist when Slurm opens the log."""
    resources = _role_resources(spec, roles) if roles else _resources(spec)
    if roles:
        steps = [f"{role.name} {role_step(spec, site, role, roles)}" for role in roles]
    else:
        nodes = int(resources["nodes"] or 1)
        steps = [f"train {training_step(spec, site, nodes)}"]
    images = [*filter(None, (spec.container, *(role.container for role in roles)))]
    warning = spec.warning_signal or "USR1"
    other = "USR2" if warning == "USR1" else "USR1"
    directives = _directives(spec, site, resources, has_folder)
    traps = (
        f"trap warn {warning}\n"
        f"trap '((${{#nl_steps[@]}} == 0)) || scancel --signal={other} \"$nl_job\"' {other}\n"
    )
    parts = [
        "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in directives) + _PREAMBLE,
        f"nl_folder={shlex.quote(site.folder)}\n"
        f"nl_name={shlex.quote(json.dumps(job_name(spec)))}\n"
        f"nl_on_event={shlex.quote(spec.on_event or '')}\n"
        f"nl_on_event_limit={max(spec.on_event_timeout, 0.01):g}\n"
        f"nl_grace={int(spec.grace)}\n{_REQUEUE_FUNCTIONS}{_BEGIN}",
        _SIGNALS + traps,
        f"cd {shlex.quote(site.workdir)} || fail 125 'cannot enter the working directory'\n"
        + "".join(
            f'{{\n{code}\n}} || fail "$?" "--setup exited with code $?"\n' for code in spec.setup
        )
        + (f"set +eu +o pipefail # whatever the set-up has chosen\n{traps}" if spec.setup else "")
        + "".join(f"export {n}={shlex.quote(v)}\n" for n, v in spec.env if v is not None)
        + f'export {RESULT_FOLDER}="$nl_results" {JOB_LOG}="$nl_log" '
        + f'{JOB_FOLDER}="$nl_results" {WARNING_VARIABLE}={warning} '
        + f"{WARNING_TIME}={spec.warning_time}\n"
        + f"export {BATCH_LIMITS}={shlex.quote(json.dumps(_limits(spec)))}\n"
        + f'export {JOB_IDENTITY}="$nl_job "{shlex.quote(job_name(spec))}\n',
        f"(umask 077 && mkdir -p {shlex.quote(site.container_home)})\n" if images else "",
        f"{DOCKER_FUNCTION}\n" if any(runtime_of(spec, i) == "docker" for i in images) else "",
        _STEPS,
        "".join(f"step {step}\n" for step in steps),
        _END,
        _after_roles(roles),
        _FINISH,
    ]
    return "\n".join(filter(None, parts))


def requeue_command(id: str, job_folder: str, results: str, reason: str) -> list[str]:
    """Does what the script would, for an agent that has lost the script with the first node."""
    code = f'nl_job=$1 nl_folder=$2 nl_results=$3\n{_REQUEUE_FUNCTIONS}requeue "$4"'
    return ["bash", "-c", code, "bash", id, job_folder, results, reason]


def _warns(spec: SubmitSpec) -> bool:
    return bool(spec.warning_signal or spec.requeue or "warning_time" in spec.given)


def _limits(spec: SubmitSpec) -> dict[str, float]:
    """For slurm/agent.py."""
    return {
        "requeues": spec.requeue,
        "failure_requeues": spec.most_failure_requeues,
        "warning_time": spec.warning_time if _warns(spec) else 0,
        # Ranks that carry on are stopped early enough for their grace and the requeue.
        "stop_after": max(spec.warning_time - spec.grace - 10, spec.warning_time / 4),
    }


def _after_roles(roles: Sequence[Role]) -> str:
    """A job is no success if it ends while a role still waits for others."""
    names = {role.name for role in roles}
    lines = [
        f'[[ $nl_status != 0 || -e $nl_results/addresses/{role.name}.started ]] ||\n    fail 125 "'
        f"role {role.name} never started: it waits until {' and '.join(awaited)} can be connected "
        f'to, and $nl_role ended first"\n'
        for role in roles
        if (awaited := [name for name in role.after if name in names])
    ]
    return "".join([*lines, _AFTER_ROLES]) if roles else ""


def _resources(spec: SubmitSpec) -> dict[str, int | str | None]:
    nodes = (spec.nodes or (spec.nnodes[1] if spec.nnodes else 1)) + spec.spare_nodes
    return {"nodes": nodes, "gpus": spec.gpus_per_node, "cpus": spec.cpus_per_task, "mem": spec.mem}


def _role_resources(spec: SubmitSpec, roles: Sequence[Role]) -> dict[str, int | str | None]:
    """Every node gets what the busiest one needs, unless the job says more."""
    nodes = max(role.first_node + role.nodes for role in roles)
    sharing = [[r for r in roles if 0 <= node - r.first_node < r.nodes] for node in range(nodes)]
    memory = max(sum(role.memory * role.per_node for role in here) for here in sharing)
    cpus = max(sum(role.cpus * role.per_node for role in here) for here in sharing)
    gpus = max(role.first_gpu + role.gpus * role.per_node for role in roles)
    return {
        "nodes": nodes,
        "gpus": None if "gpu" in (spec.gres or "") else spec.gpus_per_node or gpus,
        "cpus": spec.cpus_per_task or cpus,
        "mem": spec.mem or (f"{memory}M" if memory else None),
    }


def _directives(
    spec: SubmitSpec, site: Site, resources: dict[str, int | str | None], has_folder: bool
) -> list[str]:
    log = f"{site.folder.replace('%', '%%')}/output{'-%a' if spec.array else ''}.log"
    gres = [resources["gpus"] and f"gpu:{resources['gpus']}", spec.gres]
    options: dict[str, object] = {
        "job-name": job_name(spec),
        "nodes": resources["nodes"],
        "ntasks-per-node": 1,
        "cpus-per-task": resources["cpus"],
        "mem": resources["mem"],
        "gres": ",".join(map(str, filter(None, gres))),
        **{name: getattr(spec, name) for name in (*_AS_GIVEN, "dependency", "exclusive")},
        "array": spec.array and spec.given["array"][-1],
        "output": has_folder and log,
        "open-mode": "append",
        "requeue": bool(spec.requeue or spec.failure_requeues),  # with neither, the site decides
        "no-requeue": not (spec.requeue or spec.most_failure_requeues),
        "no-kill": bool(spec.spare_nodes or spec.is_elastic),
        "signal": _warns(spec) and f"B:{spec.warning_signal or 'USR1'}@{spec.warning_time}",
    }
    for option in spec.sbatch_arg:
        name, _, value = option[2:].partition("=")
        options[name] = value or True
    options["comment"] = " ".join(
        filter(None, (str(options.get("comment", "")), mark_of(site.folder)))
    )
    return [
        f"--{name}" if value is True else f"--{name}={_for_sbatch(str(value))}"
        for name, value in options.items()
        if value
    ]


def _for_sbatch(text: str) -> str:
    """sbatch reads these lines itself: it knows quotes, backslashes and #, and expands nothing."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
