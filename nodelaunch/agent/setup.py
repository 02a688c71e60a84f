"""Everything that is settled, and checked, before the first rank starts."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec

from nodelaunch.control.commands import Place, Start
from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.record.formats import RANK_LOGS
from nodelaunch.record.runrecord import result_folder_in
from nodelaunch.snapshot.folder import SnapshotFolders
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine
from nodelaunch.spec.plan import AttemptInfo, Plan, make_plan
from nodelaunch.spec.rendezvous import (
    Rendezvous,
    StoreSpec,
    alone,
    find_store,
    through_store,
    under_driver,
    unused_settings,
)
from nodelaunch.spec.tasks import DEFAULT_PORT, is_inside_rank
from nodelaunch.spec.values import OWN_PID
from nodelaunch.spec.variables import JOB_FOLDER
from nodelaunch.spec.world import World, find_world
from nodelaunch.system.feature import Starter
from nodelaunch.system.files import read_text, remove_folder
from nodelaunch.system.logs import check_metrics_file, make_log_folder
from nodelaunch.system.machine import dlts_variables, has_uneven_gpus, read_machine
from nodelaunch.system.network import PortClaim
from nodelaunch.system.processes import Process, read_process
from nodelaunch.system.programs import check_command, check_program
from nodelaunch.system.statefolder import LiveJob, LiveRank, make_state_folder, name_state_folder
from nodelaunch.system.tree import tag_descendants
from nodelaunch.wording import counted

_FEWEST_FILES = 24


class JobSetup:
    """This node's part of a job. Until it is `prepared`, it leaves no trace. Features see it as a
    `NodeJob`, where its attributes are described.
    """

    def __init__(self, spec: Spec, environ: Mapping[str, str], starter: Starter) -> None:
        machine = _read_machine_for(spec, environ)
        self.spec, self.machine, self.starter = spec, machine, starter
        self.world = world = find_world(spec, machine, starter.nodes)
        self.front = os.getpid()
        self.id = os.urandom(4).hex()
        self.name = starter.agent_name or self.id
        self.rendezvous, self.store = self._choose_rendezvous()
        self.has_peers = bool(self.store or (starter.hosts_coordinator and world.nodes > 1))
        has_others = world.size > len(world.local_ranks)
        named = spec.rdzv_id or (spec.enable_elastic_training and environ.get("ELASTIC_RUN_ID"))
        # Agents that nothing ties together must still agree on the run id, so theirs is a constant.
        self.run_id = named or starter.job_id or ("none" if has_others or self.store else self.id)
        self.is_partial = has_others and not self.has_peers
        self.state_folder = name_state_folder(machine.environ, self.id)
        self.job_folder = "" if is_inside_rank(environ) else environ.get(JOB_FOLDER, "")
        self.owned_folder = self.job_folder if starter.owns_job_folder else ""
        self.result_folder = starter.result_folder or result_folder_in(environ)
        self.log_folder = self._choose_log_folder()
        lasting_logs = self.log_folder if spec.log_dir or self.job_folder else None
        self.record_folder = self.owned_folder or lasting_logs or ""
        unused = unused_settings(spec) if world.has_rendezvous else []
        self.warnings = [f"--rdzv_conf {key} has no effect" for key in unused]
        if spec.watches_for_hangs and self.is_partial:
            self.warnings.append(
                "--hang_timeout sees only this agent's ranks: they must print, or call heartbeat()"
            )
        self._ports = PortClaim()
        self.undo = contextlib.ExitStack()
        self._stamped = 0
        self._tag: int | None = None

    def describe(self, launchers: tuple[Process, ...], ranks: Sequence[LiveRank] = ()) -> None:
        """Tell `nodelaunch stacks` and `clean` what runs. Call it in the supervisor."""
        self._tag = self._tag or tag_descendants()
        if not (folder := self.state_folder):
            return
        job = LiveJob(self.id, folder, self.spec.words[0], self._tag, launchers, tuple(ranks))
        if not self.starter.hosts_coordinator:
            # A job with a folder of its own is found through its entry, and not in the foreground.
            record = "" if self.owned_folder else self.record_folder or folder
            job = job._replace(record=record, has_peers=self.has_peers)
        job.save()

    @functools.cached_property
    def snapshot_folders(self) -> SnapshotFolders:
        environ = self.machine.environ
        task = self.starter.array_task or environ.get("SLURM_ARRAY_TASK_ID", "")
        return SnapshotFolders(self.spec, environ, task, self.job_folder)

    def plan(self, number: int = 0, restarts: int = 0, place: Place | None = None) -> Plan:
        """The plan of attempt `number`. With no `place` from the coordinator, it claims a port."""
        # The time goes into the names of log files, so each attempt needs a different second.
        self._stamped = max(self._stamped + bool(number), int(time.time()))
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
        """The first attempt's plan, except for its port and any ranks that a rendezvous assigns."""
        return self.plan()

    def begin_attempt(self, number: int, start: Start) -> Plan:
        if self.state_folder and not os.path.isdir(self.state_folder):
            with contextlib.suppress(OSError):  # A cleaner of temporary files has removed it.
                make_state_folder(self.state_folder)
        return self.plan(number, start.restarts, start.place)

    def end_attempt(self, plan: Plan) -> None:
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
        self._ports.release()  # The supervisor claims the port again, and must not share that.
        if spec.save_pid:
            _save_pid(self.front if spec.save_pid == OWN_PID else spec.save_pid, self.front, undo)
        if spec.enable_each_rank_log:
            make_log_folder(spec.enable_each_rank_log, "--enable_each_rank_log")
        if spec.metrics_file and not self.starter.hosts_coordinator:
            check_metrics_file(spec.metrics_file)
        if spec.snapshot_dir or spec.resume_from:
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
        if self.starter.snapshot_lock or not self.store:
            self.snapshot_folders.claim(self.starter.snapshot_lock or self.id)
        else:  # Agents that meet at a store learn which job they are of at their first Start.
            self.snapshot_folders.check()

    def _choose_rendezvous(self) -> tuple[Rendezvous, StoreSpec | None]:
        spec, world, starter = self.spec, self.world, self.starter
        if starter.lost_timeout is not None:
            return under_driver(spec, world.nodes, starter.lost_timeout), None
        folder = starter.elections_folder if world.nodes > 1 else ""
        if not (world.has_rendezvous or folder):
            return alone(spec), None
        store = find_store(spec, world, folder)
        if store.backend and not spec.dry_run:
            _require_torch()
        return through_store(spec, world, store, starter.nodes if folder else 0), store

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
        return machine  # The flags or a rendezvous say how many ranks the other nodes have.
    return machine._replace(uneven_gpus=has_uneven_gpus(environ))


def _save_pid(number: int, pid: int, undo: contextlib.ExitStack) -> None:
    """DeepSpeed's --save_pid."""
    path = f"/tmp/{number}.deepspeed"
    holder = read_text(path)
    if holder.isdigit() and read_process(int(holder)):
        raise LaunchError(f"--save_pid: {path} belongs to pid {holder}; choose another number")
    try:
        _remove(path, holder)
        with open(path, "x") as file:  # Never through a link that someone else has put in /tmp.
            undo.callback(_remove, path, str(pid))
            file.write(str(pid))
    except OSError as error:
        raise LaunchError(
            f"--save_pid: cannot write {path} ({error.strerror}); choose another number"
        ) from None


def _remove(path: str, holder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if read_text(path) == holder:
            os.unlink(path)
