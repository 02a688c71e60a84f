"""Runs in each Python rank before its script: the way in for stacks, standbys, --preload and
--auto_snapshot.

The launcher puts this folder first on PYTHONPATH. This file undoes that and hands over to the real
sitecustomize, if there is one. It may run in any interpreter, so it imports nothing of nodelaunch.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(__file__)


def _leave_the_path() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    del sys.modules[__name__]


def _leave_the_environment() -> None:
    os.environ.pop("NODELAUNCH_HOOK", None)
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != _HERE]
    if os.environ.pop("NODELAUNCH_HAD_PYTHONPATH", None) or rest:
        os.environ["PYTHONPATH"] = ":".join(rest)


def _import(name: str) -> "Any":
    """The package gets a private name, as the script may import another version of nodelaunch."""
    package = sys.modules.setdefault("_nodelaunch", type(sys)("_nodelaunch"))
    package.__path__ = [os.path.dirname(_HERE)]
    # The installed package may have changed while this process was a standby.
    state = os.environ.get("NODELAUNCH_RANK_STATE")
    if state and os.path.exists(state + ".package"):
        with open(state + ".package") as file:
            package.__path__ = [file.read() + "/nodelaunch/worker"]
    return __import__(f"_nodelaunch.{name}", fromlist=[name])


def _open_to_inspection(is_sampled: bool) -> None:
    try:
        identity = [os.environ[name] for name in ("NODELAUNCH_RANK_STATE", "RANK", "WORLD_SIZE")]
        _import("inspection").Inspection(*identity, is_sampled).open_in_rank()
    except Exception:
        pass  # the rank matters more than its stack


def _start(settings: dict[str, str]) -> None:
    """Returns only in a rank."""
    try:
        _import("start").start(settings)
    except BaseException as error:
        os.write(2, f"nodelaunch: {error!r}\n".encode())
        if "line" in settings:  # whatever happens, a standby or a server must not run the script
            os._exit(1)


def _is_a_wrapper(settings: dict[str, str]) -> bool:
    """One that is written in Python must pass the hook on to the rank."""
    return "wrapped" in settings and len(getattr(sys, "orig_argv", ())) > int(settings["wrapped"])


_words = os.environ.get("NODELAUNCH_HOOK", "").split()
_settings = dict(word.partition("=")[::2] for word in _words)
_leave_the_path()
_is_rank = not _is_a_wrapper(_settings)
if _is_rank:
    _leave_the_environment()
try:
    __import__("sitecustomize")  # if there is none, site expects this ImportError
finally:
    if _is_rank and _settings.keys() - {"sample", "auto_snapshot"}:
        _start(_settings)
    if _is_rank and "no_stack" not in _settings:
        _open_to_inspection("sample" in _settings)
    if _is_rank and "auto_snapshot" in _settings:
        _import("patching").adapt_trainers()
