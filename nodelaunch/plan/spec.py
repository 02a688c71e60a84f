"""The agent's flags. Each is declared here and nowhere else."""

from __future__ import annotations

from nodelaunch.errors import LaunchError
from nodelaunch.plan.options import Group, Options, integer, nonempty, one_of, seconds
from nodelaunch.plan.ranges import parse_ranges
from nodelaunch.plan.worldinfo import MAX_LOCAL_RANKS, MAX_NODES

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")

_world = Group("Ranks and nodes")
_program = Group("The program")
_placement = Group("Devices and cores")
_output = Group("Output and logs")
_stopping = Group("Stopping")


def _unless_none(text: str) -> str | None:
    """DeepSpeed spells "off" as None."""
    return None if text == "None" else nonempty(text)


def _address(text: str) -> str:
    if not text or not text.isprintable() or " " in text or text.startswith("-"):
        raise ValueError("expected a host name or an IP address")
    return text.removeprefix("[").removesuffix("]")


class Spec(Options):
    """What the user asked one agent to do. `words` is the script and its arguments."""

    nproc_per_node = _world.value(
        "N", integer(1, MAX_LOCAL_RANKS), None, "Ranks on this node. Default: one for each GPU."
    )
    world_info = _world.value(
        "BASE64", _unless_none, None, "DeepSpeed's map of the job: JSON {host: [device ids]}."
    )
    node_rank = _world.value("N", integer(0, MAX_NODES - 1), 0, "This node's index.")
    master_addr = _world.value("HOST", _address, "127.0.0.1", "Where rank 0 can be reached.")
    master_port = _world.value(
        "PORT",
        integer(0, 65_535),
        None,
        "The port of rank 0's store. Default: a free one on one node, 29500 on several.",
    )

    module = _program.switch("Run the script as `python -m` does.", aliases=["-m"])
    no_python = _program.switch("Run the script itself, as a program.")
    no_local_rank = _program.switch("Do not pass --local_rank=N to the script.")

    bind_cores_to_rank = _placement.switch("Give each rank physical cores of its own.")
    bind_core_list = _placement.value(
        "LIST", parse_ranges, None, "Bind to these CPUs only, such as 0-3,8."
    )

    enable_each_rank_log = _output.value(
        "DIR", _unless_none, None, "Send each rank's output to DIR/<time>_rank<N>.log instead."
    )
    log_level = _output.value(
        "LEVEL", one_of(*LOG_LEVELS), "info", f"The launcher's own words: {', '.join(LOG_LEVELS)}."
    )
    quiet = _output.switch("The same as --log_level error.", aliases=["-q"])

    grace = _stopping.value(
        "SECONDS", seconds, 30.0, "How long the ranks have between the stop signal and SIGKILL."
    )
    linger = _stopping.value(
        "SECONDS", seconds, 2.0, "How long leftovers may run on after every rank has succeeded."
    )
    save_pid = _stopping.value(
        "N", integer(0, 2**63), 0, "Keep the launcher's pid in /tmp/N.deepspeed while it runs."
    )

    def check(self) -> None:
        """Refuse flags that contradict each other."""
        if not self.words:
            raise LaunchError("no script given; try: nodelaunch --nproc_per_node 2 train.py")
        for first, second, why in _CONFLICTS:
            if self.values.get(first) and self.values.get(second):
                raise LaunchError(f"--{first} and --{second} {why}; drop one of them")


_CONFLICTS = (
    ("module", "no_python", "exclude each other"),
    ("world_info", "nproc_per_node", "both set the number of ranks"),
)
