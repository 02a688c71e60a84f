"""Everything that is settled, and checked, before the first rank starts."""

import contextlib
import functools
import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nodelaunch.config.spec import Spec
from nodelaunch.config.values import OWN_PID
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.allocation import has_uneven_gpus
from nodelaunch.host.environment import dlts_variables
from nodelaunch.host.machine import read_machine
from nodelaunch.host.processes import Process
from nodelaunch.host.programs import check_command, check_program
from nodelaunch.monitors.live import LiveJob, LiveRank, make_state_folder, name_state_folder
from nodelaunch.output.logfile import check_metrics_file, make_log_folder
from nodelaunch.output.results import result_folder_in
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.names import JOB_FOLDER, JOB_LOG, RESULT_FOLDER
from nodelaunch.plan.ranks import AttemptInfo, Plan, make_plan
from nodelaunch.plan.rendezvous import (
    Rendezvous,
    StoreSpec,
    alone,
    find_store,
    through_store,
    under_driver,
    unused_settings,
)
from nodelaunch.plan.starters import DEFAULT_PORT
from nodelaunch.plan.task import is_inside_rank, is_submitted
from nodelaunch.plan.world import World, find_world
from nodelaunch.protocol.commands import Place
from nodelaunch.report.runrecord import RANK_LOGS
from nodelaunch.system.files import remove_folder
from nodelaunch.system.kernel import tag_descendants
from nodelaunch.system.ports import PortClaim
from nodelaunch.wording import counted

if TYPE_CHECKING:
    from nodelaunch.agent.snapshotfolders import SnapshotFolders

_FEWEST_FILES = 24


class DriverInfo(NamedTuple):
    """What an agent under `run` knows of its driver."""

    id: str
    token: str  # this agent's name there
    lost_timeout: float
    coordinates: bool  # or else it only watches, and the coordinator is at the store
    task: str = ""  # of the Slurm array that the driver runs in
    hosts: int = 1


class NodeJob:
    """This node's part of a job. Until it is `prepared`, it leaves no trace."""

    def __init__(
        self, spec: Spec, environ: Mapping[str, str], driver: DriverInfo | None = None
    ) -> None:
        machine = _read_machine_for(spec, environ)
        self.spec, self.machine, self.driver = spec, machine, driver
        self.is_submitted = is_submitted(environ) and not driver
        step_nodes = int(environ.get("SLURM_STEP_NUM_NODES", 1)) if self.is_submitted else 1
        self.world = world = find_world(spec, machine, driver.hosts if driver else step_nodes)
        self.front = os.getpid()
        self.id = os.urandom(4).hex()
        self.rendezvous, self.store = self._choose_rendezvous()
        self.has_peers = bool(self.store or (driver and world.nodes > 1))
        has_others = world.size > len(world.local_ranks)
        named = spec.rdzv_id or (spec.enable_elastic_training and environ.get("ELASTIC_RUN_ID"))
        given = driver.id if driver else self.is_submitted and environ.get("SLURM_JOB_ID")
        # Agents that nothing ties together must still agree on it.
        self.run_id = named or given or ("none" if has_others or self.store else self.id)
        self.state_folder = name_state_folder(machine.environ, self.id)
        self.job_folder = "" if is_inside_rank(environ) else environ.get(JOB_FOLDER, "")
        self.result_folder = result_folder_in(environ)
        self.log_folder = self._choose_log_folder()
        self.is_partial = has_others and not self.has_peers  # no coordinator sees the whole job
        unused = unused_settings(spec) if world.has_rendezvous else []
        self.warnings = [f"--rdzv_conf {key} has no effect" for key in unused]
        if spec.watches_for_hangs and self.is_partial:
            self.warnings.append(
                "--hang_timeout sees only this agent's ranks: they must print, or call heartbeat()"
            )
        self.typed: Spec | None = None  # the user's own command line, if this agent is all of it
        self._ports = PortClaim()
        self.undo = contextlib.ExitStack()
        self._stamped = 0
        self._tag: int | None = None

    def describe(self, launchers: tuple[Process, ...], ranks: Sequence[LiveRank] = ()) -> None:
        """Tell `nodelaunch stacks` and `clean` what runs. Call it in the supervisor."""
        self._tag = self._tag or tag_descendants()
        if folder := self.state_folder:
            record = self.record_folder or folder
            job = LiveJob(self.id, folder, self.spec.words[0], self._tag, launchers, tuple(ranks))
            job._replace(record=record if self.takes_requests else "").save()

    @property
    def record_folder(self) -> str:
        """Of the job record, should the coordinator run here. Each role has its own."""
        is_kept = self.spec.log_dir or self.job_folder
        return self.owned_folder or (self.log_folder if is_kept else "") or ""

    @property
    def owned_folder(self) -> str:
        """The job folder, if the job's record and requests are this agent's to look after."""
        job_log = self.machine.environ.get(JOB_LOG, "")
        is_role = self.spec.log_dir == f"{os.path.dirname(job_log)}/{self.spec.role}"
        return "" if self.driver or (self.is_submitted and is_role) else self.job_folder

    @property
    def takes_requests(self) -> bool:
        """Whether requests come through its state folder."""
        return not (self.owned_folder or (self.driver and self.driver.coordinates))

    @functools.cached_property
    def snapshot_folders(self) -> "SnapshotFolders":
        from nodelaunch.agent.snapshotfolders import SnapshotFolders

        environ = self.machine.environ
        task = self.driver.task if self.driver else environ.get("SLURM_ARRAY_TASK_ID", "")
        return SnapshotFolders(self.spec, environ, task, self.job_folder)

    def plan(self, number: int = 0, restarts: int = 0, place: Place | None = None) -> Plan:
        """Attempt `number`. With no `place` from the coordinator, it claims a port anew."""
        self._stamped = max(self._stamped + bool(number), int(time.time()))  # a new one each time
        stamp = time.strftime("%Y%m%d%H%M%S", time.localtime(self._stamped))
        if place:
            origin = f"attempt {number}, {counted(place.nodes, 'node')}"
            world = self.world._replace(**place._asdict(), origin=origin)
        else:
            world = self._with_port(self.world)
        attempt = AttemptInfo(
            self.run_id,
            self.state_folder,
            self.log_folder,
            stamp,
            number,
            restarts,
            bool(self.job_folder),
        )
        return make_plan(self.spec, self.machine, world, attempt)

    def claim_port(self) -> int:
        return self._ports.free()

    @functools.cached_property
    def provisional_plan(self) -> Plan:
        """As the first attempt will be, but for its port."""
        return self.plan()

    def forget_attempt(self, plan: Plan) -> None:
        if self.state_folder:
            remove_folder(f"{self.state_folder}/attempt_{plan.attempt.number}")

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        with self.undo:
            self._prepare(self.undo)
            yield

    def _prepare(self, undo: contextlib.ExitStack) -> None:
        """Raise any error that can be found now, and only then make the job's files."""
        spec = self.spec
        if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _FEWEST_FILES:
            problem = f"only {files} files may be open, and the launcher needs {_FEWEST_FILES}"
            raise LaunchError(f"{problem}; raise ulimit -n", LAUNCH_FAILED)
        for script in {
            rank.command[2 if spec.runs_python else 0] for rank in self.provisional_plan.ranks
        }:
            check_command(spec, script, self.machine)
        for program in {rank.wrapper[0] for rank in self.provisional_plan.ranks if rank.wrapper}:
            check_program(program, self.machine.environ)
        self._ports.release()  # the claim that lasts must be the supervisor's alone
        if spec.save_pid:
            from nodelaunch.system.pidfile import save_pid

            save_pid(self.front if spec.save_pid == OWN_PID else spec.save_pid, self.front, undo)
        if spec.enable_each_rank_log:
            make_log_folder(spec.enable_each_rank_log, "--enable_each_rank_log")
        if spec.metrics_file and not (self.driver and self.driver.coordinates):
            check_metrics_file(spec.metrics_file)
        if spec.names_snapshots:
            self._claim_snapshot_folder()
        if self.log_folder:
            make_log_folder(os.path.dirname(self.log_folder), "--log_dir")
            os.mkdir(self.log_folder, 0o777 if spec.log_dir or self.job_folder else 0o700)
        try:
            make_state_folder(self.state_folder)
            undo.callback(remove_folder, self.state_folder)
        except OSError as error:
            self.warnings.append(
                f"cannot use {os.path.dirname(self.state_folder)} ({error.strerror}), so stacks, "
                "heartbeats and clean will not work; name another folder in NODELAUNCH_STATE_DIR"
            )
            self.state_folder = ""

    def _claim_snapshot_folder(self) -> None:
        """Agents that meet at a store do not know their job yet, and claim it at their first start.
        A requeue is the same job, as a lost node may keep its lock on a network file system.
        """
        if self.is_submitted:
            self.snapshot_folders.claim(f"slurm {self.machine.environ.get('SLURM_JOB_ID')}")
        elif self.store:
            self.snapshot_folders.check()
        else:
            self.snapshot_folders.claim(self.driver.id if self.driver else self.id)

    def restore_state_folder(self) -> None:
        """A cleaner of temporary files may have removed it."""
        if self.state_folder and not os.path.isdir(self.state_folder):
            with contextlib.suppress(OSError):
                make_state_folder(self.state_folder)

    def _choose_rendezvous(self) -> tuple[Rendezvous, StoreSpec | None]:
        spec, world, environ = self.spec, self.world, self.machine.environ
        if self.driver and self.driver.coordinates:
            return under_driver(spec, world.nodes, self.driver.lost_timeout), None
        folder = environ.get(RESULT_FOLDER, "") if self.is_submitted and world.nodes > 1 else ""
        if not (world.has_rendezvous or folder):
            return alone(spec), None
        if folder:  # each step has a coordinator of its own, also after a requeue
            step = (environ.get(f"SLURM_{name}", "0") for name in ("RESTART_COUNT", "STEP_ID"))
            folder += f"/rendezvous/{'.'.join(step)}"
        store = find_store(spec, world, folder)
        if store.backend and not spec.dry_run:
            _require_torch()
        agents = int(environ.get("SLURM_STEP_NUM_NODES", world.nodes)) if folder else 0
        return through_store(spec, world, store, agents), store

    def _choose_log_folder(self) -> str | None:
        spec, parent = self.spec, self.spec.log_dir
        if not parent and self.job_folder and os.access(self.job_folder, os.W_OK):
            parent = f"{self.job_folder}/{RANK_LOGS}"
        if not parent and spec.needs_log_folder:
            parent = self.machine.environ.get("TMPDIR") or "/tmp"
        if not parent or parent == os.devnull:
            return None
        name = f"{self.run_id.replace('/', '-')}_{self.machine.host}-{self.id}"
        return os.path.join(os.path.abspath(parent), name)

    def _with_port(self, world: World) -> World:
        if not world.master_port:
            preferred = DEFAULT_PORT if self.spec.world_info else None
            return world._replace(master_port=self._ports.free(preferred))
        if world.first_rank == 0 and not (self.spec.dry_run or world.has_rendezvous):
            self._ports.named(world.master_port)
        return world


def _require_torch() -> None:
    from importlib.util import find_spec

    if not find_spec("torch"):
        raise LaunchError(
            f"a rendezvous needs torch, which {sys.executable} lacks; install nodelaunch's extra "
            "named torch: pip install '.[torch]' in its clone"
        )


def _read_machine_for(spec: Spec, environ: Mapping[str, str]) -> Machine:
    if spec.enable_elastic_training:
        environ = {**environ, **dlts_variables(environ.get("NODELAUNCH_SYSROOT", ""))}
    machine = read_machine(environ, spec.binds)
    if spec.world_info or spec.is_torchrun or spec.nproc_per_node or spec.wants_rendezvous:
        return machine  # the flags or a rendezvous say how many ranks the other nodes have
    return machine._replace(uneven_gpus=has_uneven_gpus(environ))
