"""The srun command of each step, with its container. Pure: the results are shell text."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from nodelaunch.spec.commandflags import SubmitSpec
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.jobfile import Role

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
