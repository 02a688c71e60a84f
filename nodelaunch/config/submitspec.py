"""The flags that `submit` adds to the agent's."""

from __future__ import annotations

import re

from nodelaunch.config import values
from nodelaunch.config.limits import MAX_LOCAL_RANKS, MAX_NODES
from nodelaunch.config.options import Group
from nodelaunch.config.spec import Spec
from nodelaunch.config.values import array_tasks, integer, line, nonempty, one_of, slurm_option
from nodelaunch.errors import LaunchError

NOT_OF_ROLES = ("preload", "module", "no_python", "nnodes")
_OF_A_PLACE = ("world_info", "node_rank", "standalone")

_job = Group("The Slurm job")
_preemption = Group("Preemption")
_container = Group("Containers")


class SubmitSpec(Spec):
    name = _job.value("NAME", line, None, "Default: the script's.", aliases=["--job_name"])
    nodes = _job.value("N", integer(1, MAX_NODES), None, "Nodes, with one agent each. Default: 1.")
    gpus_per_node = _job.value("N", integer(0, MAX_LOCAL_RANKS), None, "Each gets a rank.")
    cpus_per_task = _job.value("N", integer(1, 10**6), None, "For each node.", aliases=["--cpus"])
    mem = _job.value("SIZE", line, None, "For each node.", aliases=["--memory"])
    time = _job.value("LIMIT", line, None, "As sbatch takes it, like the next eight.")
    partition = _job.value("NAME", line, None, "The partition.")
    account = _job.value("NAME", line, None, "The account.")
    qos = _job.value("NAME", line, None, "The quality of service.")
    gres = _job.value("LIST", line, None, "Resources for each node, such as gpu:h100:8.")
    constraint = _job.value("FEATURES", line, None, "What the nodes must have.")
    nodelist = _job.value("NODES", line, None, "Use these nodes.")
    exclude = _job.value("NODES", line, None, "Avoid these nodes.")
    dependency = _job.value("LIST", line, None, "Start after these, such as afterok:1234.")
    exclusive = _job.switch("Share no node with another job.")
    array = _job.value("TASKS", array_tasks, None, "Submit an array, such as 0-9 or 0-99%4.")
    setup = _job.repeated("CMD", nonempty, "Shell code to run first, such as: module load cuda.")
    env = _job.repeated(
        "NAME[=VALUE]",
        values.variable,
        "Set a variable, or pass it to a container; HF_* passes all that match.",
    )
    sbatch_arg = _job.repeated(
        "OPTION", slurm_option, "One more for sbatch: --sbatch_arg=--mail-type=END."
    )
    srun_arg = _job.repeated("OPTION", slurm_option, "Any further option for srun.")
    python = _job.value("PATH", line, None, "Default: this one, or python3 in a container.")
    job_dir = _job.value("DIR", line, None, "Where its folder is made. Default: nodelaunch-jobs.")
    copy_code = _job.switch("Run from a copy of the git repository as it is now.")
    copy_code_limit = _job.value(
        "SIZE", values.size, 200 << 20, "Refuse to copy more bytes than this."
    )
    only = _job.value("ROLE", line, None, "Of a job file's roles, run this one alone.")
    script_only = _job.switch("Print the sbatch script, and submit nothing.")
    wait = _job.switch("Follow the log, and exit with the job's status.")

    warning_signal = _preemption.value(
        "NAME",
        lambda text: one_of("USR1", "USR2")(text.upper().removeprefix("SIG")),
        None,
        "Warn the ranks with USR1 or USR2 before the time limit. Default, with --requeue: USR1.",
    )
    warning_time = _preemption.value("SECONDS", integer(1, 65_535), 120, "How long before it.")
    requeue = _preemption.value(
        "N",
        integer(0, 10**6),
        0,
        "After a warning, return to the queue up to N times (3).",
        bare="3",
    )
    failure_requeues = _preemption.value(
        "N",
        integer(0, 10**6),
        None,
        "The same after preemption or a node's failure. Default: as --requeue, or else 10.",
    )
    spare_nodes = _preemption.value(
        "N", integer(0, MAX_NODES), 0, "More nodes, to replace failed ones; needs --max_restarts."
    )

    container = _container.value(
        "IMAGE", line, None, "Apptainer for a .sif, folder/ or URL; pyxis for a .sqsh; else Docker."
    )
    container_runtime = _container.value(
        "NAME", one_of("apptainer", "singularity", "pyxis", "docker"), None, "Or choose it."
    )
    mount = _container.repeated("FROM[:TO[:ro]]", line, "Also mount this in the container.")
    container_args = _container.value("'ARGS'", values.shell_words, None, "More for the runtime.")

    @property
    def gpus(self) -> int | None:
        """How many GPUs each node is asked for, by either flag."""
        counts = re.findall(r"(?:^|,)gpu(?::[^:,]+)??(?::([0-9]{1,9}))?(?=,|$)", self.gres or "")
        return sum(int(count or 1) for count in counts) if counts else self.gpus_per_node

    @property
    def most_failure_requeues(self) -> int:
        default = self.requeue if "requeue" in self.given else 10
        return default if self.failure_requeues is None else self.failure_requeues

    def takes_default(self, name: str) -> bool:
        if name in _OF_A_PLACE or (self.is_job_file and name in NOT_OF_ROLES):
            return False
        if name in ("json", "wait"):
            return not (self.script_only or self.dry_run or self.json or self.wait)
        pairs = (("gpus_per_node", "gres"), ("nodes", "nnodes"))
        return super().takes_default(name) and not self.is_overruled(name, *pairs)

    def check(self) -> None:
        super().check()
        for flag in _OF_A_PLACE:
            if flag in self.given:
                raise LaunchError(f"Slurm gives each node its place; drop --{flag}")
        if self.nodes and self.nnodes and self.nodes < self.nnodes[0]:
            raise LaunchError(f"--nodes is {self.nodes}, fewer than {self.spelled('nnodes')}")
        if self.gpus_per_node and "gpu" in (self.gres or ""):
            raise LaunchError("--gpus_per_node and --gres both ask for GPUs; drop one")
        if self.spare_nodes and not self.restarts:
            raise LaunchError("--spare_nodes needs --max_restarts; add it")
        if self.wait and (self.script_only or self.dry_run):
            raise LaunchError("--wait has nothing to wait for, as nothing is submitted; drop it")
        for option in self.sbatch_arg:
            if option.partition("=")[0] in ("--array", "--clusters", "--cluster"):
                fix = "use --array" if "array" in option else "set SLURM_CLUSTERS instead"
                raise LaunchError(f"with --sbatch_arg={option}, the job could not be found; {fix}")
        for_a_container = self.mount or self.container_args or self.container_runtime
        if for_a_container and not (self.container or self.is_job_file):
            raise LaunchError("--mount and the --container_ flags need --container IMAGE")

    def _check_json(self) -> None:
        if self.json and (self.script_only or self.dry_run or self.wait):
            raise LaunchError("--json prints the job that was submitted, and nothing else; drop it")
