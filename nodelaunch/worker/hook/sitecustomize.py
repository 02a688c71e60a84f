"""Runs in each Python rank before its script: the way in for stacks, standbys and --preload.

The launcher puts this folder first on PYTHONPATH. This file undoes that and hands over to the real
sitecustomize, if there is one. It may run in any interpreter, so it imports nothing of nodelaunch.
"""

import faulthandler
import os
import sys

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
STACK_SIGNAL = 61  # SIGRTMAX - 3; monitors/stacks.py reads the number from the file


def _leave_no_trace() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != here]
    if os.environ.pop("NODELAUNCH_HAD_PYTHONPATH", None) or rest:
        os.environ["PYTHONPATH"] = ":".join(rest)
    del sys.modules[__name__]


def _offer_stack() -> None:
    try:
        path = os.environ["NODELAUNCH_RANK_STATE"] + ".stack"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        faulthandler.register(STACK_SIGNAL, fd, all_threads=True)
        os.write(fd, f"{os.getpid()} {fd} {STACK_SIGNAL}\n".encode())
    except (KeyError, OSError):
        pass  # the rank matters more than its stack


def _shield_loader_workers() -> None:
    """Slurm sends a job's warning to every process. A DataLoader worker would die of it, or run the
    handler that it has inherited and write a checkpoint of its own.
    """
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") not in _LOADERS:
        frame = frame.f_back
    if frame.f_back and (signal := sys.modules.get("signal")):
        for signum in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(signum, signal.SIG_IGN)


def _start(settings: dict[str, str]) -> None:
    """Returns only in a rank. The package gets a private name, as the script may import another
    version of nodelaunch.
    """
    try:
        package = sys.modules["_nodelaunch"] = type(sys)("_nodelaunch")
        package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
        __import__("_nodelaunch.start", fromlist=["start"]).start(settings)
    except BaseException as error:
        os.write(2, f"nodelaunch: {error!r}\n".encode())
        if "line" in settings:  # whatever happens, a standby or a server must not run the script
            os._exit(1)


_leave_no_trace()
_words = os.environ.pop("NODELAUNCH_HOOK", "").split()
_settings = dict(word.partition("=")[::2] for word in _words)
try:
    __import__("sitecustomize")  # if there is none, site expects this ImportError
finally:
    if _settings:
        _start(_settings)
    if "no_stack" not in _settings:
        _offer_stack()
        os.register_at_fork(after_in_child=_shield_loader_workers)
