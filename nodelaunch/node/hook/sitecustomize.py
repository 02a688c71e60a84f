"""Runs in each Python rank before its script, and lets the launcher ask for the rank's stack.

The launcher puts this folder first on PYTHONPATH. This file undoes that and hands over to the real
sitecustomize, if there is one. It may run in any interpreter, so it imports nothing of nodelaunch.
"""

import faulthandler
import os
import sys

STACK_SIGNAL = 61  # SIGRTMAX - 3; node/stacks.py reads the number from the file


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


def _serve_forks(settings: str) -> bool:
    """Returns only in a forked rank, saying whether it may offer its stack."""
    try:
        import json

        sys.path.insert(0, os.path.dirname(__file__))
        server = __import__("nodelaunch_forkserver")
        del sys.path[0], sys.modules[server.__name__]
        server.serve(json.loads(settings))
        return bool(json.loads(settings)["stack"])
    except BaseException as error:  # whatever happens, the server must never run the script
        os.write(2, f"nodelaunch: preload: {error!r}\n".encode())
        os._exit(1)


_leave_no_trace()
_preload = os.environ.pop("NODELAUNCH_PRELOAD", None)
try:
    __import__("sitecustomize")  # if there is none, site expects this ImportError
finally:
    if not _preload or _serve_forks(_preload):
        _offer_stack()
