"""Everything that is settled, and checked, before the first rank starts."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import time
from collections.abc import Iterator, Mapping

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.host.allocation import has_uneven_gpus
from nodelaunch.host.environment import dlts_variables
from nodelaunch.host.machine import read_machine
from nodelaunch.host.programs import check_command
from nodelaunch.node.files import remove_folder
from nodelaunch.node.live import make_live_folder, name_live_folder
from nodelaunch.node.output.logfile import make_log_folder
from nodelaunch.node.pidfile import save_pid
from nodelaunch.node.ports import PortClaim
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.ranks import Attempt, Plan, make_plan
from nodelaunch.plan.spec import Spec
from nodelaunch.plan.starters import DEFAULT_PORT
from nodelaunch.plan.values import OWN_PID
from nodelaunch.plan.variables import WARNING_VARIABLE
from nodelaunch.plan.world import World, find_world

_FEWEST_FILES = 24


class NodeJob:
    """This node's part of a job. Until it is `prepared`, it leaves no trace."""

    def __init__(self, spec: Spec, environ: Mapping[str, str], driver: str | None = None) -> None:
        """`driver` is the id of the one that ties this agent to the job's others."""
        machine = _read_machine_for(spec, environ)
        self.spec, self.machine = spec, machine
        self.world = find_world(spec, machine)
        self.front = os.getpid()
        self.id = os.urandom(4).hex()
        has_others = self.world.size > len(self.world.local_ranks)
        submitted_as = environ.get("SLURM_JOB_ID") if WARNING_VARIABLE in environ else None
        named = spec.rdzv_id or (spec.enable_elastic_training and environ.get("ELASTIC_RUN_ID"))
        # Agents that nothing ties together must still agree on it.
        own = "none" if has_others or self.world.meets else self.id
        self.run_id = named or driver or submitted_as or own
        self.state_folder = name_live_folder(machine.environ, self.id)
        self.log_folder = self._choose_log_folder()
        self.warnings: list[str] = []
        # No driver and no rendezvous tells its watchdog of the others' progress.
        is_untied = spec.watches_for_hangs and has_others and not (driver or self.world.meets)
        self.shares_progress_by_file = is_untied and bool(submitted_as)
        if is_untied and not submitted_as:
            self.warnings.append(
                "--hang_timeout sees only this agent's ranks: they must print, or call heartbeat()"
            )
        self._ports = PortClaim()
        self.undo = contextlib.ExitStack()
        self._stamped = 0

    def plan(
        self, number: int = 0, world: World | None = None, restarts: int | None = None
    ) -> Plan:
        """Attempt `number`. Without a `world` from a rendezvous, each call claims a port anew."""
        self._stamped = max(self._stamped + bool(number), int(time.time()))  # a new one each time
        stamp = time.strftime("%Y%m%d%H%M%S", time.localtime(self._stamped))
        restarts = number if restarts is None else restarts
        attempt = Attempt(self.run_id, self.state_folder, self.log_folder, stamp, number, restarts)
        return make_plan(self.spec, self.machine, world or self._with_port(self.world), attempt)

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
        """Raise any error that can be foreseen, and only then make the job's files."""
        spec = self.spec
        if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _FEWEST_FILES:
            problem = f"only {files} files may be open, and the launcher needs {_FEWEST_FILES}"
            raise LaunchError(f"{problem}; raise ulimit -n", LAUNCH_FAILED)
        for script in {
            rank.command[2 if spec.runs_python else 0] for rank in self.provisional_plan.ranks
        }:
            check_command(spec, script, self.machine)
        self._ports.release()  # the claim that lasts must be the supervisor's alone
        if spec.save_pid:
            save_pid(self.front if spec.save_pid == OWN_PID else spec.save_pid, self.front, undo)
        if spec.enable_each_rank_log:
            make_log_folder(spec.enable_each_rank_log, "--enable_each_rank_log")
        if self.log_folder:
            make_log_folder(os.path.dirname(self.log_folder), "--log_dir")
            os.mkdir(self.log_folder, 0o777 if spec.log_dir else 0o700)
        try:
            make_live_folder(self.state_folder)
            undo.callback(remove_folder, self.state_folder)
        except OSError as error:
            self.warnings.append(
                f"cannot use {os.path.dirname(self.state_folder)} ({error.strerror}), so stacks, "
                "heartbeats and clean will not work; name another folder in NODELAUNCH_STATE_DIR"
            )
            self.state_folder = ""

    def _choose_log_folder(self) -> str | None:
        spec, parent = self.spec, self.spec.log_dir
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
        if world.first_rank == 0 and not (self.spec.dry_run or world.meets):
            self._ports.named(world.master_port)
        return world


def _read_machine_for(spec: Spec, environ: Mapping[str, str]) -> Machine:
    if spec.enable_elastic_training:
        environ = {**environ, **dlts_variables(environ.get("NODELAUNCH_SYSROOT", ""))}
    machine = read_machine(environ, spec.binds)
    if spec.world_info or spec.is_torchrun or spec.nproc_per_node or spec.wants_rendezvous:
        return machine  # the flags or a rendezvous say how many ranks the other nodes have
    return machine._replace(uneven_gpus=has_uneven_gpus(environ))
