"""The flags of each command, beyond the agent's own, and which command takes which."""

from __future__ import annotations

import re

from nodelaunch.errors import LaunchError
from nodelaunch.spec import values
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.options import Group, Options
from nodelaunch.spec.values import (
    MAX_LOCAL_RANKS,
    MAX_NODES,
    array_tasks,
    integer,
    line,
    nonempty,
    one_of,
    parse_ranges,
    seconds,
    slurm_option,
)

HYDRA = ("mpich", "impi", "mvapich")  # the MPIs that share this launcher
NOT_OF_ROLES = ("preload", "module", "no_python", "nnodes")
_OF_A_PLACE = ("world_info", "node_rank", "standalone")

_hosts = Group("Hosts")
_transport = Group("Reaching them")
_environment = Group("Their environment")


class RunSpec(Spec):
    program = ("nodelaunch", "run")

    hostfile = _hosts.value(
        "FILE", str, None, 'Lines of "NAME slots=N". Default: /job/hostfile.', aliases=["-H"]
    )
    host = _hosts.value(
        "A,B", nonempty, None, "Or the hosts: a,b:4,n[1-8].", aliases=["--hosts", "-host"]
    )
    include = _hosts.value("FILTER", str, None, "Only these: a,b or a@b:0,2.", aliases=["-i"])
    exclude = _hosts.value("FILTER", str, None, "All but these.", aliases=["-e"])
    num_nodes = _hosts.value("N", integer(-1, MAX_NODES), None, "Only the first N hosts.")
    num_gpus = _hosts.value(
        "N",
        integer(-1, MAX_LOCAL_RANKS),
        None,
        "N GPUs of each host.",
        aliases=["--num_accelerators"],
    )
    force_multi = _hosts.switch("Use the transport even for this host alone.")
    elastic_training = _hosts.switch("The same as --enable_elastic_training.")
    extra_launch_args = _hosts.value(
        "K=V,FLAG", nonempty, None, "More of the agent's flags, as colossalai takes them."
    )
    autotuning = _hosts.value("MODE", values.no_autotuning, None, "DeepSpeed's; refused.")

    launcher = _transport.value(
        "NAME",
        lambda text: one_of("ssh", "pdsh", "slurm", "openmpi", *HYDRA)(text.lower()),
        "ssh",
        "ssh, pdsh, slurm, openmpi, mpich, impi or mvapich.",
    )
    launcher_args = _transport.value("'ARGS'", values.shell_words, None, "More arguments for it.")
    ssh_port = _transport.value("PORT", integer(1, 65_535), None, "Default: as ssh is configured.")
    no_ssh = _transport.switch("Start only the node that --node_rank names, here.")
    no_ssh_check = _transport.switch("No effect: the check costs no connection of its own.")
    connect_limit = _transport.value("N", integer(1, 10**6), 32, "Connection attempts at one time.")
    connect_timeout = _transport.value(
        "SECONDS", seconds, 60.0, "How long a host may take to answer; no limit under Slurm."
    )
    lost_timeout = _transport.value(
        "SECONDS", seconds, 120.0, "After so long a silence, both sides stop."
    )
    detach = _transport.switch("Go on in the background; see status, logs, wait and stop.")
    name = _transport.value("NAME", nonempty, None, "A detached job's name. Default: the script's.")
    job_dir = _transport.value(
        "DIR", nonempty, None, "Where its folder is made. Default: nodelaunch-jobs."
    )

    env = _environment.repeated(
        "NAME[=VALUE]", values.variable, "Forward or set a variable; HF_* forwards all that match."
    )
    exclude_env = _environment.repeated("NAME", nonempty, "Do not forward it; * matches any text.")
    python = _environment.value(
        "PATH", nonempty, None, "The hosts' interpreter. Default: this one."
    )
    workdir = _environment.value("DIR", nonempty, None, "The hosts' directory. Default: this one.")
    venv_script = _environment.value("FILE", nonempty, None, "Source this in bash on each host.")

    def takes_default(self, name: str) -> bool:
        if name == "world_info" or (name == "node_rank" and not self.no_ssh):
            return False
        pairs = (("hostfile", "host"), ("nproc_per_node", "num_gpus"))
        return super().takes_default(name) and not self.is_overruled(name, *pairs)

    def check(self) -> None:
        super().check()
        if self.hostfile and self.host:
            raise LaunchError("--hostfile and --host both name the hosts; drop one")
        if self.world_info:
            raise LaunchError("run works out --world_info from the hosts; drop it")
        if "node_rank" in self.given and not self.no_ssh:
            raise LaunchError("run gives each host its --node_rank; drop it, or add --no_ssh")
        if 0 in (self.num_nodes, self.num_gpus, self.lost_timeout):
            raise LaunchError("--num_nodes, --num_gpus and --lost_timeout cannot be 0")
        if self.nproc_per_node and (self.num_gpus or -1) > 0:
            raise LaunchError("--nproc_per_node and --num_gpus both set the ranks; drop one")


_job = Group("The Slurm job")
_preemption = Group("Preemption")
_container = Group("Containers")


class SubmitSpec(Spec):
    name = _job.value("NAME", line, None, "Default: the script's.", aliases=["--job_name"])
    nodes = _job.value("N", integer(1, MAX_NODES), None, "Nodes, with one agent each. Default: 1.")
    gpus_per_node = _job.value("N", integer(0, MAX_LOCAL_RANKS), None, "Each gets a rank.")
    cpus_per_task = _job.value("N", integer(1, 10**6), None, "For each node.", aliases=["--cpus"])
    mem = _job.value("SIZE", line, None, "For each node.", aliases=["--memory"])
    time = _job.value("LIMIT", line, None, "The time limit, such as 4:00:00.")
    partition = _job.value("NAME", line, None, "The partition, as in sbatch.")
    account = _job.value("NAME", line, None, "The account to charge.")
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
    copy_code_limit = _job.value("SIZE", values.size, 200 << 20, "Refuse to copy more than this.")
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


_flags = Group("Flags")


class CheckSpec(RunSpec):
    timeout = Group("The check").value("SECONDS", seconds, 60.0, "For each collective.")

    def takes_default(self, name: str) -> bool:
        """Those for a user's job would be lost on the check, or tell of it as if it were one."""
        is_of_hosts = name in vars(RunSpec) and name not in ("detach", "name", "job_dir")
        is_wanted = is_of_hosts or name in ("timeout", "dry_run", "nproc_per_node")
        return name == "json" or (is_wanted and super().takes_default(name))

    def _check_json(self) -> None:
        """Here it also gives the result."""


class CleanFlags(Options):
    dry_run = _flags.switch("Only list them.")


class JobFlags(Options):
    interleaved = True
    json = _flags.switch("Print the jobs as JSON.")


class StatusFlags(JobFlags):
    watch = _flags.switch("Keep showing its nodes and ranks, the odd ones first, until it ends.")


class WaitFlags(JobFlags):
    timeout = _flags.value("SECONDS", seconds, None, "Give up after so long, with status 124.")


class StopFlags(JobFlags):
    all = _flags.switch("All of your nodelaunch jobs.")

    def takes_default(self, name: str) -> bool:
        return name != "all"  # A default --all would turn the stop of one job into that of all.


class LogsFlags(JobFlags):
    follow = _flags.switch(
        "Go on until the job ends, across restarts and requeues.", aliases=["-f"]
    )
    lines = _flags.value(
        "N",
        integer(0, 10**9),
        None,
        "Only the last N lines; of each rank, where they are told apart.",
        aliases=["-n"],
    )
    rank = _flags.value("RANKS", parse_ranges, None, "Only these ranks, such as 0 or 0-3,8.")
    host = _flags.value("NAME", nonempty, None, "Only the ranks of this host.")
    attempt = _flags.value(
        "N",
        integer(-(10**9), 10**9),
        None,
        "Only this attempt, as report numbers it; -1 is the latest.",
    )

    def takes_default(self, name: str) -> bool:
        # A default --host is meant for `run`, where it names all of a job's hosts.
        return name != "host"


class ReportFlags(Options):
    interleaved = True
    json = _flags.switch("Print it as JSON.")
    html = _flags.value("FILE", nonempty, None, "Write it as one page, with a timeline.")


class SteerFlags(Options):
    interleaved = True
    timeout = _flags.value(
        "SECONDS", seconds, 900.0, "Stop waiting after so long, with status 124."
    )


class RestartFlags(SteerFlags):
    step = _flags.value("N", integer(0, 2**62), None, "Go back to the snapshot of this step.")


class SnapshotsFlags(Options):
    interleaved = True
    json = _flags.switch("Print it as JSON.")
    step = _flags.value(
        "N", integer(0, 2**62), None, "Only this step. Default for --export: the newest."
    )
    export = _flags.value(
        "OUT", nonempty, None, "Write a step to this new folder, in DCP's format."
    )
    no_weights_only = _flags.switch("Export any object. To read it may run code from the files.")


FLAGS: dict[str, type[Options]] = {
    "run": RunSpec,
    "check": CheckSpec,
    "submit": SubmitSpec,
    "exec": Spec,
    "status": StatusFlags,
    "wait": WaitFlags,
    "logs": LogsFlags,
    "stop": StopFlags,
    "report": ReportFlags,
    "signal": SteerFlags,
    "restart": RestartFlags,
    "drain": SteerFlags,
    "snapshots": SnapshotsFlags,
    "stacks": Options,
    "clean": CleanFlags,
}
