"""The flags that `run` adds to the agent's."""

from __future__ import annotations

from nodelaunch.config import values
from nodelaunch.config.limits import MAX_LOCAL_RANKS, MAX_NODES
from nodelaunch.config.options import Group
from nodelaunch.config.spec import Spec
from nodelaunch.config.values import integer, nonempty, one_of, seconds
from nodelaunch.errors import LaunchError

HYDRA = ("mpich", "impi", "mvapich")  # the MPIs that share this launcher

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
