"""What the supervisor process keeps from one attempt to the next."""

from __future__ import annotations

from collections.abc import Collection

from nodelaunch.node.console import Console
from nodelaunch.node.loop import Loop
from nodelaunch.node.orders import Orders
from nodelaunch.node.spawn import raise_file_limit
from nodelaunch.node.tree import Tree
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.spec import Spec


class Node:
    def __init__(self, spec: Spec, machine: Machine, line: int, signals: Collection[int]) -> None:
        raise_file_limit()
        self.spec, self.machine = spec, machine
        self.loop = Loop()
        self.tree = Tree(self.loop)
        self.orders = Orders(self.loop, self.tree, line, signals, spec.signals_to_handle)
        self.console = Console(self.loop, "error" if spec.quiet else spec.log_level)
        for outlet in self.console.outlets:
            outlet.on_gone = self.orders.reader_gone
