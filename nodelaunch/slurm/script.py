"""Renders the sbatch script, with the srun command of each step and its container. It is pure, and
user text stays text.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from nodelaunch.spec.commandflags import SubmitSpec
from nodelaunch.spec.flags import Spec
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

_PACKAGE_INSIDE = "/opt/nodelaunch"
# Docker's daemon passes on no variable and no GPU unless told, and outlives its client.
DOCKER_FUNCTION = r"""in_docker() {
    local name=nodelaunch-$SLURM_JOB_ID-$SLURM_STEP_ID-$SLURM_NODEID variable group options=()
    for variable in "${!SLURM_@}" "${!NCCL_@}" "${!NODELAUNCH_@}"; do
        options+=(--env "$variable")
    done
    options+=(--env "USER=$(id -un)") # the image's /etc/passwd does not know the user
    for group in $(id -G); do
        options+=(--group-add "$group")
    done
    local visible=${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-}} dev=${NODELAUNCH_SYSROOT:-}/dev
    if [[ $visible && -e $dev/kfd && ! -e $dev/nvidiactl ]]; then
        # The container is outside the job's cgroup, so it needs the node's own numbers.
        options+=(--device /dev/kfd --device /dev/dri --group-add "$(stat -c %g "$dev/kfd")")
        options+=(--env "ROCR_VISIBLE_DEVICES=${SLURM_STEP_GPUS:-$visible}")
    elif [[ $visible == MIG-* ]]; then # Slurm's numbers for these mean nothing to Docker
        options+=(--gpus "\"device=$visible\"" --env "CUDA_VISIBLE_DEVICES=$visible")
    elif [[ $visible ]]; then
        options+=(--gpus "\"device=${SLURM_STEP_GPUS:-$visible}\"")
    fi
    [[ ! -d /dev/infiniband ]] || options+=(--device /dev/infiniband)
    # In a session of its own, this also acts if the step is killed outright.
    exec 3> >(setsid -f sh -c "trap '' HUP INT TERM; cat; docker rm --force $name" >/dev/null 2>&1)
    exec docker run --rm --name "$name" --user "$(id -u):$(id -g)" --network host --ipc host \
        --uts host --ulimit memlock=-1 "${options[@]}" "$@"
}
export -f in_docker"""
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
# The job is over, and srun only waits for a lost node. After disown, bash does not report the kill.
trap 'disown "${nl_steps[@]}" 2>/dev/null; kill -KILL "${nl_steps[@]}"' URG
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


class Site(NamedTuple):
    """What a script needs to know of where it is submitted."""

    workdir: str
    python: str
    package: str  # nodelaunch's own folder, which containers mount
    folder: str  # the job's
    home: str  # the user's

    @property
    def container_home(self) -> str:
        """Triton and Hugging Face write there. The user's own could hide the image's packages."""
        return f"{self.folder}/home"


def runtime_of(spec: SubmitSpec, image: str) -> str:
    if spec.container_runtime:
        return spec.container_runtime
    if image.endswith(".sqsh"):
        return "pyxis"
    is_apptainer = image.endswith((".sif", "/")) or "://" in image or image.startswith(("/", "."))
    return "apptainer" if is_apptainer else "docker"


def quote(word: str) -> str:
    """As shlex.quote, but a flag's name stays outside the quotes."""
    flag, equals, value = word.partition("=")
    if equals and flag.startswith("--") and flag == shlex.quote(flag):
        return f"{flag}={shlex.quote(value)}"
    return shlex.quote(word)


def training_step(spec: SubmitSpec, site: Site, nodes: int) -> str:
    agent = spec.narrow(Spec).replace(dry_run=None, json=None, no_defaults=None)
    if spec.spare_nodes and not spec.nnodes:
        agent = agent.replace(nnodes=spec.nodes or 1)
    has_gpus = bool(spec.gpus)
    if agent.is_torchrun and has_gpus and not spec.nproc_per_node:
        agent = agent.replace(nproc_per_node="gpu")
    if spec.recovers or spec.names_snapshots:  # the agents deal with failures among themselves
        options = ["--kill-on-bad-exit=0", "--no-kill", "--wait=0"]
    else:
        options = ["--kill-on-bad-exit=1"]
    if spec.cpus_per_task:  # srun does not inherit it
        options.append(f"--cpus-per-task={spec.cpus_per_task}")
    return _step(spec, site, nodes, options, spec.container, has_gpus, agent.argv())


def role_step(spec: SubmitSpec, site: Site, role: Role, roles: Sequence[Role]) -> str:
    image = role.container or spec.container
    replicas = {other.name: other.replicas for other in roles}
    settings = {
        **{key: getattr(role, key) for key in ("name", "gpus", "first_gpu", "seed")},
        "env": dict(role.env),
        "after": {name: replicas[name] for name in role.after if name in replicas},
    }
    package = f"{_PACKAGE_INSIDE}/nodelaunch" if image else site.package
    replica = [f"{package}/slurm/replica.py", json.dumps(settings), *role.command]
    agent = Spec(spec.narrow(Spec).given, replica).replace(
        dry_run=None,
        json=None,
        role=role.name,
        nproc_per_node=role.per_node,
        log_dir=f"{site.folder}/{role.name}",
        log_prefix=spec.log_prefix or "${role_name} ${rank}: ",
    )
    options = ["--overlap", "--whole", f"--relative={role.first_node}", "--kill-on-bad-exit=1"]
    return _step(spec, site, role.nodes, options, image, bool(role.gpus), agent.argv())


def _step(
    spec: SubmitSpec,
    site: Site,
    nodes: int,
    options: list[str],
    image: str | None,
    has_gpus: bool,
    flags: list[str],
) -> str:
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL"]
    options = [*options, *spec.srun_arg]
    if not image:
        lines = [srun, options, [spec.python or site.python, "-m", "nodelaunch"], flags]
    else:
        # Our package is mounted, so the image needs nothing but Python.
        start = f"import sys; sys.path.append({_PACKAGE_INSIDE!r}); import nodelaunch.cli.main as m"
        agent = [spec.python or "python3", "-c", f"{start}; m.main()"]
        lines = [srun, options, *_container(spec, site, image, has_gpus), agent, flags]
    return " \\\n    ".join(" ".join(map(quote, words)) for words in lines)


def _container(spec: SubmitSpec, site: Site, image: str, has_gpus: bool) -> list[list[str]]:
    own = [site.workdir, site.folder, f"{site.package}:{_PACKAGE_INSIDE}/nodelaunch:ro"]
    mounts = [mount if ":" in mount else f"{mount}:{mount}" for mount in (*own, *spec.mount)]
    more, runtime = spec.container_args or [], runtime_of(spec, image)
    names = [name for name, _ in spec.env]
    targets = (mount.split(":")[1].rstrip("/") for mount in mounts)
    has_home = any(f"{site.home}/".startswith(f"{target}/") for target in targets)
    if runtime == "pyxis":
        options = [f"--container-image={image}", f"--container-workdir={site.workdir}"]
        options += ["--container-writable", *more]
        options += [f"--container-env={','.join(names)}"] if names else []
        return [options, [f"--container-mounts={','.join(mounts)}"]]
    if runtime == "docker":
        call = ["bash", "-c", 'in_docker "$@"', "docker", f"--workdir={site.workdir}"]
        call += [f"--env=HOME={site.home if has_home else site.container_home}", *more]
        return [call, *([f"--volume={m}"] for m in mounts), [*(f"--env={n}" for n in names), image]]
    home = "--no-home" if has_home else f"--home={site.container_home}:{site.home}"
    call = [runtime, "exec", home, *(["--nv"] if has_gpus else []), *more]
    return [call, *([f"--bind={mount}"] for mount in mounts), [f"--pwd={site.workdir}", image]]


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
