"""Everything that is settled, and checked, before the first rank starts."""

from __future__ import annotations

import os

from nodelaunch.host.programs import check_program, check_script
from nodelaunch.node.ports import PortClaim
from nodelaunch.node.state import state_root
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.ranks import Attempt, Plan, interpreter, make_plan
from nodelaunch.plan.spec import Spec
from nodelaunch.plan.world import DEFAULT_PORT, World, find_world


class Job:
    """This node's part of a job. Making one leaves no trace, so a dry run makes one too."""

    def __init__(self, spec: Spec, machine: Machine) -> None:
        self.spec, self.machine = spec, machine
        self.world = find_world(spec, machine)
        self.id = os.urandom(4).hex()
        self.run_id = spec.rdzv_id or (self.id if self.world.nodes == 1 else "none")
        self.state_folder = f"{state_root(machine.environ)}/{machine.host}-{self.id}"
        self.ports = PortClaim()

    def check_command(self, plan: Plan) -> None:
        environ = self.machine.environ
        script_at = 2 if self.spec.runs_python else 0
        for script in {rank.command[script_at] for rank in plan.ranks}:
            if not self.spec.runs_python:
                check_program(script, environ)
            elif not self.spec.module:
                check_script(script, environ)
        if self.spec.runs_python:
            check_program(interpreter(self.machine), environ)

    def plan(self) -> Plan:
        world = self._with_port(self.world)
        return make_plan(self.spec, self.machine, world, Attempt(self.run_id, self.state_folder))

    def _with_port(self, world: World) -> World:
        if not world.master_port:
            preferred = DEFAULT_PORT if self.spec.world_info else None
            return world._replace(master_port=self.ports.free(preferred))
        if world.first_rank == 0 and not self.spec.dry_run:
            self.ports.named(world.master_port)
        return world
