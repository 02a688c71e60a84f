"""A process launcher for distributed PyTorch training.

The names in `__all__` are the whole public API. Every other submodule is private.
"""

import os

TYPE_CHECKING = False  # without importing typing: a rank's start-up passes through here
if TYPE_CHECKING:
    from nodelaunch import snapshot
    from nodelaunch.cli.launch import launch
    from nodelaunch.diagnose.heartbeat import heartbeat
    from nodelaunch.errors import LaunchError, RankError
    from nodelaunch.inference import Placement, infer
    from nodelaunch.jobs.api import find, stop, stop_all, submit, submit_array, wait
    from nodelaunch.jobs.states import Job

__version__ = "0.2.0"
__all__ = [
    "Job",
    "LaunchError",
    "Placement",
    "RankError",
    "__version__",
    "find",
    "heartbeat",
    "infer",
    "launch",
    "snapshot",
    "stop",
    "stop_all",
    "submit",
    "submit_array",
    "wait",
]

_HOMES = {
    **dict.fromkeys(("LaunchError", "RankError"), "errors"),
    "launch": "cli.launch",
    "heartbeat": "diagnose.heartbeat",
    "Job": "jobs.states",
    **dict.fromkeys(("Placement", "infer"), "inference"),
    **dict.fromkeys(("find", "stop", "stop_all", "submit", "submit_array", "wait"), "jobs.api"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "snapshot":
            return __import__("nodelaunch.snapshot", fromlist=["save"])
        if name not in _HOMES:
            raise AttributeError(f"module 'nodelaunch' has no attribute {name!r}")
        value = globals()[name] = getattr(
            __import__(f"nodelaunch.{_HOMES[name]}", fromlist=[name]), name
        )
        return value


if "NODELAUNCH_RANK_STATE" in os.environ:
    from nodelaunch.system.keptpackage import keep_package

    keep_package()  # a rank's first heartbeat or save may come hours from now
