"""The agent's flags. Each is declared here and nowhere else."""

from __future__ import annotations

from nodelaunch.errors import LaunchError
from nodelaunch.spec import values
from nodelaunch.spec.options import Group, Options
from nodelaunch.spec.values import (
    MAX_LOCAL_RANKS,
    MAX_NODES,
    integer,
    nonempty,
    one_of,
    parse_ranges,
    seconds,
)

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
# The shortest timeout of --hang_timeout auto is this many times longer while ranks start up or use
# a CPU.
BUSY_FACTOR = 15

_world = Group("Ranks and nodes")
_program = Group("The program")
_placement = Group("Devices and cores")
_output = Group("Output and logs")
_hangs = Group("Hangs, stragglers and bad output")
_watching = Group("Being told")
_stopping = Group("Stopping")
_restarts = Group("Restarts")
_rendezvous = Group("Elastic mode")
_idle = Group("Accepted for torchrun's sake, with no effect")


class Spec(Options):
    """What the user asked one agent to do. `words` is the script and its arguments."""

    runs_a_script = True
    program: tuple[str, ...] = ("nodelaunch",)

    nproc_per_node = _world.value(
        "N",
        values.process_count,
        None,
        "Ranks on this node: a number, gpu, cpu or auto. Default: one for each visible GPU, "
        "or one with --nnodes, --standalone or an --rdzv flag.",
        aliases=["--nproc"],
        pet=True,
    )
    nnodes = _world.value(
        "N",
        values.node_range,
        None,
        "The number of nodes; MIN:MAX makes the job elastic.",
        aliases=["--nnode"],
        pet=True,
    )
    standalone = _world.switch("One node, on a free port, whatever surrounds it.", pet=True)
    world_info = _world.value(
        "BASE64", values.unless_none, None, "DeepSpeed's map of the job: JSON {host: [device ids]}."
    )
    node_rank = _world.value("N", integer(0, MAX_NODES - 1), 0, "This node's index.", pet=True)
    master_addr = _world.value(
        "HOST", values.address, "127.0.0.1", "Where rank 0 can be reached.", pet=True
    )
    master_port = _world.value(
        "PORT",
        integer(0, 65_535),
        None,
        "The port of rank 0's store. Default: a free one on one node, 29500 on several.",
        pet=True,
    )
    role = _world.value("NAME", str, "default", "The ranks' ROLE_NAME.", pet=True)
    dry_run = _world.switch("Show what would run where, and start nothing.")
    json = _world.switch("Print as JSON: the plan of --dry_run, a submitted job, or a check.")
    no_defaults = _world.switch("Take no flag from NODELAUNCH_ variables or pyproject.toml.")

    module = _program.switch("Run the script as `python -m` does.", aliases=["-m"], pet=True)
    no_python = _program.switch("Run the script itself, as a program.", pet=True)
    run_path = _program.switch("Run the script with Python, even with --no_python.", pet=True)
    no_local_rank = _program.switch(
        "Do not pass --local_rank=N to the script.", aliases=["--use_env"]
    )
    wrap = _program.value(
        "COMMAND",
        values.wrapper,
        None,
        "Put this before each rank, with {rank}, {local_rank}, {host} and {attempt} filled in.",
    )
    wrap_ranks = _program.value(
        "RANKS", values.rank_set, None, "Only before these, such as 0,last."
    )
    wrap_timeout = _program.value(
        "SECONDS", seconds, 300.0, "How long it may take to write its file, beyond the grace."
    )

    gpus_per_rank = _placement.value(
        "K", integer(1, MAX_LOCAL_RANKS), None, "Give each rank K GPUs, in NODELAUNCH_DEVICES."
    )
    virtual_local_rank = _placement.switch(
        "Show each rank only its own GPUs, with LOCAL_RANK=0.", pet=True
    )
    bind_cores_to_rank = _placement.switch("Give each rank physical cores of its own.")
    bind_core_list = _placement.value(
        "LIST", parse_ranges, None, "Bind to these CPUs only, such as 0-3,8."
    )
    numa_binding = _placement.value(
        "MODE",
        one_of("node", "socket", "exclusive", "core-complex"),
        None,
        "Bind each rank beside its GPU: node, socket, exclusive or core-complex.",
        pet=True,
    )
    no_smt = _placement.switch("When binding, use one hardware thread of each core.")
    no_memory_binding = _placement.switch("When binding, leave memory unbound.")

    log_dir = _output.value(
        "DIR", str, None, "Keep each rank's output, and the run record, under DIR.", pet=True
    )
    redirects = _output.value(
        "STREAMS",
        values.stream_choice,
        None,
        "Send these to files only: 1 stdout, 2 stderr, 3 both; or by local rank, 0:1,1:3.",
        aliases=["-r"],
        pet=True,
    )
    tee = _output.value(
        "STREAMS",
        values.stream_choice,
        None,
        "Send these to files, and with a prefix to the console. Alone, it means both.",
        aliases=["-t"],
        bare="3",
        pet=True,
    )
    enable_each_rank_log = _output.value(
        "DIR", values.unless_none, None, "Send each rank's output to DIR/<time>_rank<N>.log only."
    )
    log_prefix = _output.value(
        "TEMPLATE",
        values.prefix_template,
        None,
        "Start each console line so: ${host}, ${rank}, ${local_rank}, ${role_name}, ${time}.",
        aliases=["--log_line_prefix_template"],
        variables=["PET_LOG_LINE_PREFIX_TEMPLATE", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"],
    )
    ranks_filter = _output.value(
        "RANKS", values.rank_set, None, "Show only these ranks on the console, such as 0,last."
    )
    local_ranks_filter = _output.value(
        "RANKS", values.rank_set, None, "The same by local rank, on every node.", pet=True
    )
    duplicate_stdout_filters = _output.value(
        "A,B", values.needles, None, "Copy lines with A or B to filtered_stdout.log.", pet=True
    )
    duplicate_stderr_filters = _output.value(
        "A,B", values.needles, None, "Copy lines with A or B to filtered_stderr.log.", pet=True
    )
    log_max_size = _output.value("SIZE", values.size, None, "Rotate log files at this size: 100M.")
    log_keep = _output.value(
        "N", integer(0, 10**9), None, "Keep only N rotated pieces of each file. Default: all."
    )
    stdin_rank = _output.value(
        "RANK", values.rank_or_none, 0, "The rank that has stdin, or none. Default: 0."
    )
    log_level = _output.value(
        "LEVEL", one_of(*LOG_LEVELS), "info", f"The launcher's own words: {', '.join(LOG_LEVELS)}."
    )
    quiet = _output.switch("The same as --log_level error.", aliases=["-q"])

    hang_timeout = _hangs.value(
        "SECONDS",
        values.hang_timeout,
        0.0,
        "After so long without progress, name the rank that holds up the rest and exit 124. "
        "auto learns it from the job, and warns first.",
    )
    first_progress_timeout = _hangs.value(
        "SECONDS", seconds, 0.0, "The same, until the first progress. Default: --hang_timeout."
    )
    on_straggler = _hangs.value(
        "ACTION",
        one_of("warn", "drop"),
        None,
        "Look for a rank that the others keep waiting for: warn, or also drop a node that is slow.",
    )
    fail_on = _hangs.repeated(
        "REGEX",
        values.pattern,
        "A line of output that matches is a failure of its rank: loss.*nan.",
    )
    no_stack_hook = _hangs.switch(
        "Put nothing into the ranks: no standbys, no collectives, and stacks need py-spy."
    )

    on_event = _watching.value(
        "COMMAND",
        nonempty,
        None,
        "A shell command that gets each start, failure, restart and so on, as JSON on its stdin.",
    )
    on_event_timeout = _watching.value("SECONDS", seconds, 10.0, "Its time limit.")
    metrics_file = _watching.value(
        "PATH", nonempty, None, "Keep the job's state there, in Prometheus's text format."
    )
    termination_log = _watching.value(
        "FILE",
        nonempty,
        None,
        "Write the cause of a failure there. Default: /dev/termination-log, if it exists.",
    )

    grace = _stopping.value(
        "SECONDS",
        seconds,
        30.0,
        "How long the ranks have between the stop signal and SIGKILL.",
        aliases=["--shutdown_timeout"],
        variables=["PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"],
    )
    linger = _stopping.value(
        "SECONDS", seconds, 2.0, "How long leftovers may run on after every rank has succeeded."
    )
    save_pid = _stopping.value(
        "N",
        values.pid_or_own,
        0,
        "Keep the launcher's pid in /tmp/N.deepspeed while it runs. Alone, N is the command's pid.",
        bare="own",
    )
    signals_to_handle = _stopping.value(
        "LIST",
        values.signal_numbers,
        frozenset[int](),
        "More signals that are forwarded and then stop the job, as SIGTERM does.",
        pet=True,
    )

    max_restarts = _restarts.value(
        "N", integer(0, 10**9), None, "Start all ranks again after a failure or a hang.", pet=True
    )
    restart_window = _restarts.value(
        "SECONDS", seconds, 0.0, "Count only the restarts of this last period against that budget."
    )
    restart_grace = _restarts.value("SECONDS", seconds, 5.0, "--grace, before a restart.")
    restart_backoff = _restarts.value(
        "SECONDS", seconds, 30.0, "The longest pause for a job that keeps failing at its start."
    )
    no_restart_codes = _restarts.value(
        "LIST", parse_ranges, None, "Exit statuses that end the job for good, such as 2,64-78."
    )
    gpu_free_timeout = _restarts.value(
        "SECONDS", seconds, 60.0, "How long a restart waits for the old ranks' GPU memory."
    )
    no_standby = _restarts.switch("Keep no standby processes, which import ahead of a restart.")
    preload = _restarts.value(
        "MODULES", values.module_names, None, "Import these once, and fork the ranks: torch,numpy."
    )
    auto_snapshot = _restarts.switch(
        "Save and resume an unchanged script that uses Hugging Face's or Lightning's Trainer."
    )
    snapshot_dir = _restarts.value(
        "DIR",
        nonempty,
        None,
        "Write snapshots there, and resume from there. Nodes must share it. "
        "Default: in the job's folder.",
    )
    resume_from = _restarts.value(
        "PATH",
        nonempty,
        None,
        "Start from another run's snapshots: their folder, or one step of it.",
    )
    snapshot_interval = _restarts.value(
        "SECONDS", seconds, 600.0, "The time between writes to disk."
    )
    snapshot_keep = _restarts.value(
        "N", integer(1, 10**6), 6, "How many are kept: the newest, and older ones across the run."
    )
    snapshot_replicas = _restarts.value(
        "N",
        integer(0, 16),
        1,
        "On how many other nodes each node's shards are also held, if the job can outlive a node.",
    )
    snapshot_overhead = _restarts.value(
        "PERCENT",
        values.percent,
        2.0,
        "The share of the time that --auto_snapshot and snapshot.State may spend on saves.",
    )

    rdzv_backend = _rendezvous.value(
        "NAME",
        nonempty,
        "static",
        "c10d, static, etcd-v2 (for etcd 3.5 or older), or a backend registered with torch.",
        pet=True,
    )
    rdzv_endpoint = _rendezvous.value(
        "HOST:PORT", values.endpoint, None, "The rendezvous store.", pet=True
    )
    rdzv_id = _rendezvous.value(
        "ID", nonempty, None, "The job's name, the same on every node.", pet=True
    )
    rdzv_conf = _rendezvous.value(
        "K=V,...",
        values.settings,
        None,
        "Timeouts, such as join_timeout=900, and the backend's settings.",
        pet=True,
    )
    local_addr = _rendezvous.value(
        "HOST", values.address, None, "The address at which peers reach this node.", pet=True
    )

    enable_elastic_training = _rendezvous.switch(
        "DeepSpeed's elastic mode: a store at the master's address and port, with 100 restarts."
    )
    min_elastic_nodes = _rendezvous.value(
        "N", integer(-1, MAX_NODES), None, "With it: the fewest nodes. Default: 1."
    )
    max_elastic_nodes = _rendezvous.value(
        "N", integer(-1, MAX_NODES), None, "With it: the most nodes. Default: all."
    )
    node_unit = _rendezvous.value("K", integer(1, MAX_NODES), 1, "Keep the nodes a multiple of K.")
    no_grow = _rendezvous.switch("Never stop running ranks just to add a node.")
    grow_cooldown = _rendezvous.value("SECONDS", seconds, 60.0, "The least time between growths.")
    max_node_drops = _rendezvous.value(
        "N",
        integer(0, 10**6),
        3,
        "Keep out a host that drops out N times in an hour; 0 never does.",
    )
    health_check = _rendezvous.value(
        "CMD", nonempty, None, "A shell command that this node must pass before each attempt."
    )
    health_check_timeout = _rendezvous.value("SECONDS", seconds, 300.0, "Its time limit.")

    monitor_interval = _idle.value("SECONDS", seconds, None, "Nothing is polled.", pet=True)
    start_method = _idle.value(
        "NAME", one_of("spawn", "fork", "forkserver"), None, "Ranks are programs.", pet=True
    )
    event_log_handler = _idle.value("null", values.null_handler, None, "See --log_dir.", pet=True)
    logs_specs = _idle.value("default", values.default_logs_specs, None, "See --log_dir.", pet=True)

    @property
    def verbosity(self) -> str:
        return "error" if self.quiet else self.log_level

    @property
    def restarts(self) -> int:
        default = 100 if self.enable_elastic_training else 0
        return default if self.max_restarts is None else self.max_restarts

    @property
    def role_name(self) -> str:
        return "trainer" if self.enable_elastic_training and "role" not in self.given else self.role

    @property
    def is_elastic(self) -> bool:
        return self.enable_elastic_training or bool(self.nnodes and self.nnodes[0] < self.nnodes[1])

    @property
    def may_gain_nodes(self) -> bool:
        """Whether DeepSpeed's elastic flags allow for several, whatever --world_info names."""
        bounds = (self.min_elastic_nodes or 0, self.max_elastic_nodes or 0)
        return self.enable_elastic_training and max(bounds) > 1

    @property
    def recovers(self) -> bool:
        """Whether the job can outlive a failed rank or a lost node."""
        return bool(self.restarts) or self.is_elastic

    @property
    def wants_standbys(self) -> bool:
        is_held = self.runs_python and not self.has_python_options  # -I or -S would skip the hook
        return self.recovers and is_held and not (self.no_standby or self.no_stack_hook)

    @property
    def samples_collectives(self) -> bool:
        """If so, the hook is wanted under --no_python too, where other programs can see it."""
        return self.watches_for_hangs or "on_straggler" in self.given

    @property
    def wants_rendezvous(self) -> bool:
        """Whether it needs one, if it has several nodes."""
        return self.recovers or self.rdzv_backend != "static" or self.names_snapshots

    @property
    def names_snapshots(self) -> bool:
        return bool(self.snapshot_dir or self.resume_from or self.auto_snapshot)

    @property
    def passes_local_rank(self) -> bool:
        return bool(self.world_info) and not (self.no_local_rank or self.is_elastic)

    @property
    def splits_streams(self) -> bool:
        return any(any(choice.values()) for choice in (self.tee, self.redirects) if choice)

    @property
    def needs_log_folder(self) -> bool:
        """Even if no --log_dir names one."""
        duplicates = bool(self.duplicate_stdout_filters or self.duplicate_stderr_filters)
        return duplicates or (self.splits_streams and not self.enable_each_rank_log)

    @property
    def watches_for_hangs(self) -> bool:
        return bool(self.hang_timeout or self.first_progress_timeout)

    @property
    def learns_timeout(self) -> bool:
        return self.given.get("hang_timeout", ("",))[-1].startswith("auto")

    @property
    def startup_timeout(self) -> float:
        """0 for none."""
        factor = BUSY_FACTOR if self.learns_timeout else 1
        return self.first_progress_timeout or self.hang_timeout * factor

    @property
    def is_torchrun(self) -> bool:
        """Whether the world is described in torchrun's terms, with torchrun's defaults."""
        return bool(self.nnodes or self.standalone) or any(n[:5] == "rdzv_" for n in self.given)

    @property
    def is_job_file(self) -> bool:
        return bool(self.words) and self.words[0].lower().endswith(".toml")

    @property
    def runs_python(self) -> bool:
        return self.run_path or not self.no_python

    @property
    def has_python_options(self) -> bool:
        """As in: nodelaunch -- -c CODE."""
        return self.runs_python and self.words[0].startswith("-")

    @property
    def runs_file(self) -> bool:
        """Whether the first word is the path of a Python script."""
        return self.runs_python and not (self.module or self.has_python_options)

    @property
    def binds(self) -> bool:
        return bool(self.bind_cores_to_rank or self.bind_core_list or self.numa_binding)

    def idle_flags(
        self, has_rendezvous: bool, has_log_folder: bool, has_job_folder: bool
    ) -> list[str]:
        """Those that were given and change nothing."""
        declared = self.declared()
        idle = {name for name in self.given if declared[name].group == _idle.title}
        if not has_rendezvous:
            idle |= {"rdzv_conf", "local_addr", "node_unit", "no_grow", "grow_cooldown"}
            idle |= {"max_node_drops", "snapshot_replicas"}
        if not (self.snapshot_dir or has_job_folder or (self.fail_on and self.restarts)):
            idle.add("snapshot_interval")
        if not self.enable_elastic_training:
            idle |= {"min_elastic_nodes", "max_elastic_nodes"}
        if not has_rendezvous and (self.rdzv_backend != "static" or self.standalone):
            idle |= {"rdzv_backend", "rdzv_endpoint"}
        elif self.rdzv_endpoint:
            idle |= {"master_addr", "master_port"} if self.rdzv_endpoint[1] else {"master_addr"}
        if not self.binds:
            idle |= {"no_smt", "no_memory_binding"}
        if not (self.restarts or has_rendezvous):
            idle |= {"restart_window", "restart_grace", "restart_backoff", "no_restart_codes"}
        if not self.recovers:
            idle.add("no_standby")
        if self.no_stack_hook:
            idle.add("on_straggler")
        if not self.wrap:
            idle |= {"wrap_ranks", "wrap_timeout"}
        if not self.on_event:
            idle.add("on_event_timeout")
        if not self.log_max_size:
            idle.add("log_keep")
        if not (has_log_folder or self.enable_each_rank_log):
            idle.add("log_max_size")
        return [f"--{name}" for name in self.given if name in idle - self.origins.keys()]

    def takes_default(self, name: str) -> bool:
        if name == "json":
            return self.dry_run
        if name.startswith(_OF_NODES) and self.standalone:
            return False
        if name == "standalone" and any(flag.startswith(_OF_NODES) for flag in self.given):
            return False
        return not self.is_overruled(name, *_CONFLICTS, *_ALTERNATIVES)

    def is_overruled(self, name: str, *pairs: tuple[str, ...]) -> bool:
        """Whether a flag that it is paired with is in effect."""
        return any(self.parsed.get(b if name == a else a) for a, b, *_ in pairs if name in (a, b))

    @classmethod
    def is_inherited(cls, name: str) -> bool:
        """Whether a default also holds for a launch inside a rank. One that lays out the outer job,
        or names its files, must not.
        """
        of_layout = (group.title for group in (_world, _placement, _rendezvous))
        # None for a flag of `run` or `submit`, which is about hosts.
        option = cls.declared().get(name)
        return bool(option and option.group not in of_layout and not name.startswith(_OF_ONE_JOB))

    def check(self) -> None:
        """Refuse flags that contradict each other."""
        if not self.words:
            raise LaunchError("no script given; try: nodelaunch --nproc_per_node 2 train.py")
        for first, second, why in _CONFLICTS:
            if self.parsed.get(first) and self.parsed.get(second):
                raise LaunchError(
                    f"{self.spelled(first)} and {self.spelled(second)} {why}; drop one"
                )
        if self.preload and self.has_python_options:
            raise LaunchError("--preload needs a script or --module, and no options for Python")
        self._check_json()
        most = self.nnodes[1] if self.nnodes else 1
        if self.standalone and most > 1:
            raise LaunchError(f"--standalone is one node, but --nnodes allows {most}; drop one")

    def _check_json(self) -> None:
        if self.json and not self.dry_run:
            raise LaunchError("--json shows a plan; add --dry_run")


_OF_NODES = ("nnodes", "node_rank", "master_", "rdzv_")
_OF_ONE_JOB = (
    *("snapshot_", "resume_from", "auto_snapshot"),
    *("on_event", "metrics_file", "termination_log", "save_pid", "wrap", "stdin_rank"),
    *("module", "no_python", "run_path", "ranks_filter", "local_ranks_filter"),
)
# Two ways to say one thing, of which a default must not add the other.
_ALTERNATIVES = (("quiet", "log_level"), ("world_info", "nnodes"))
_CONFLICTS = (
    ("module", "no_python", "exclude each other"),
    ("preload", "no_python", "exclude each other, as only Python ranks can be forked"),
    ("auto_snapshot", "no_stack_hook", "exclude each other, as the hook finds the Trainer"),
    ("module", "run_path", "exclude each other"),
    ("world_info", "nproc_per_node", "both set the number of ranks"),
    ("world_info", "standalone", "both set the number of nodes"),
    ("bind_cores_to_rank", "numa_binding", "are two ways to bind"),
)
