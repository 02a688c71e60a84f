"""Runs at the start of each Python under `nodelaunch exec`, which has put this on PYTHONPATH.

A launcher's command is replaced before it has imported anything. In any other program, torch's
launch_agent is replaced once it is imported: `run` and `elastic_launch` both end in that. This may
be any interpreter, so nothing of nodelaunch is imported until it is needed.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOME = os.path.realpath(__file__).rsplit("/", 4)[0]
_TORCH_API = "torch.distributed.launcher.api"
# Programs and modules, each with the kind of launch that it stands for.
_ENTRIES = {
    "torchrun": "torchrun",
    "-m torch.distributed.run": "torchrun",
    "deepspeed": "deepspeed",
    "ds": "deepspeed",
    "-m deepspeed.launcher.runner": "deepspeed",
    "-m deepspeed.launcher.launch": "torchrun",
}


def _import(name: str) -> "Any":
    sys.path.insert(0, _HOME)
    try:
        __import__("nodelaunch")
    finally:
        del sys.path[0]
    return __import__("nodelaunch.cli." + name, fromlist=[name])


def _replace_a_launcher() -> None:
    program = os.path.basename(sys.argv[0])
    if program == "-m":
        program = "-m " + sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    if program in _ENTRIES:
        command = _import("launcher").launcher_command(_ENTRIES[program])
        os.execv(command[0], command + sys.argv[1:])


class _TorchFinder:
    _is_asking = False  # True while this finder asks the others, one of which may ask it back.

    def find_spec(self, name: str, path: "Any", target: object = None) -> "Any":
        if name != _TORCH_API or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = __import__("importlib.util").util.find_spec(name)
        finally:
            self._is_asking = False
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module: object) -> None:
                execute(module)
                _replace_agent(module)

            spec.loader.exec_module = exec_module
        return spec


def _replace_agent(api: "Any") -> None:
    theirs = api.launch_agent

    def launch_agent(config: object, entrypoint: object, args: object, **more: object) -> object:
        try:
            serve = _import("torchapi").server_for(entrypoint)
        except ImportError as error:
            print("nodelaunch: warning: this launch is left to torch:", error, file=sys.stderr)
            return theirs(config, entrypoint, args, **more)
        return serve(config, entrypoint, args)

    api.launch_agent = launch_agent


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
del sys.modules[__name__]
try:
    __import__("sitecustomize")  # if there is none, site expects this ImportError
finally:
    if hasattr(sys, "orig_argv"):  # from Python 3.10, which nodelaunch needs
        _replace_a_launcher()
        sys.meta_path.insert(0, _TorchFinder())
