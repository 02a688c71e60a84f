"""Opens a rank, and the processes that it starts with multiprocessing, to diagnose/stacks.py."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys

from .compiling import CompileNotes
from .patching import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec, PathFinder
    from typing import Any

STACK_SIGNAL = 61  # SIGRTMAX - 3; diagnose/stacks.py reads the number from the file
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_WARNINGS = (_signal.SIGUSR1, _signal.SIGUSR2)
_HELPERS = ("from multiprocessing.forkserver ", "from multiprocessing.resource_tracker ")
_IN_SPAWNED = """
try:
    import sys
    sys.modules["_nodelaunch"] = package = type(sys)("_nodelaunch")
    package.__path__ = [folder]
    from _nodelaunch.inspection import Inspection
    Inspection(*identity).open_in_spawned(is_loader)
except Exception:
    pass
"""


class Inspection:
    def __init__(self, state_file: str, rank: str, world_size: str, is_sampled: bool) -> None:
        self._state_file = state_file
        self._records: Any = None
        self._identity = state_file, rank, world_size, is_sampled
        self._patches = {
            "multiprocessing.spawn": self._follow_spawns,
            "multiprocessing.util": _shield_helpers,
            "torch.distributed.distributed_c10d": self._await_process_group,
            **CompileNotes(state_file).patches,
        }

    def open_in_rank(self) -> None:
        self._open(is_rank=True)

    def open_in_spawned(self, is_loader_worker: bool) -> None:
        _shield(is_loader_worker)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _WARNINGS)  # see _shield_helpers
        self._open(is_rank=False)

    def _open(self, is_rank: bool) -> None:
        os.register_at_fork(after_in_child=lambda: _shield(_is_in_loader()))
        flags = os.O_WRONLY | os.O_APPEND | (os.O_CREAT | os.O_TRUNC if is_rank else 0)
        fd = os.open(f"{self._state_file}.stack", flags, 0o600)
        faulthandler.register(STACK_SIGNAL, fd, all_threads=True)
        if is_rank:
            os.write(fd, f"{os.getpid()} {fd} {STACK_SIGNAL}\n".encode())
        when_imported(self._patches)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        """The agent says where the job's own nodelaunch is, if the installed one has changed."""
        if name != "nodelaunch":
            return None
        try:
            with open(f"{self._state_file}.package") as note:
                home = note.read()
        except OSError:
            return None
        finder: type[PathFinder] = sys.modules["_frozen_importlib_external"].PathFinder
        return finder.find_spec(name, [home])

    def _follow_spawns(self, spawn: Any) -> None:
        """A spawned child has no hook. It unpickles this data first, and ignores unknown keys."""
        prepare, folder = spawn.get_preparation_data, os.path.dirname(__file__)

        def get_preparation_data(name: str) -> object:
            names = {"folder": folder, "identity": self._identity, "is_loader": _is_in_loader()}
            return {**prepare(name), "nodelaunch": _Call(exec, (_IN_SPAWNED, names))}

        spawn.get_preparation_data = get_preparation_data

    def _await_process_group(self, c10d: Any) -> None:
        state_file, rank, size, is_sampled = self._identity
        if not (update := getattr(c10d, "_update_default_pg", None)):
            return

        def _update_default_pg(group: Any) -> None:
            update(group)
            try:
                if self._records:
                    self._records.note_groups()  # they are about to be destroyed
                # Under other numbers, as in the children of mp.spawn, it is another job.
                if group is not None and (group.rank(), group.size()) == (int(rank), int(size)):
                    from .collectives import Records

                    self._records = self._records or Records(c10d, state_file)
                    self._records.offer(is_sampled)
            except Exception:  # all of this is private to torch, and must never fail the script
                pass

        c10d._update_default_pg = _update_default_pg


class _Call:
    """Made when it is unpickled."""

    def __init__(self, function: object, arguments: tuple[object, ...]) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def _is_in_loader() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") not in _LOADERS:
        frame = frame.f_back
    return bool(frame.f_back)


def _shield(is_loader_worker: bool) -> None:
    """Slurm sends a job's warning to every process. A DataLoader worker would die of it, or run the
    handler that it has inherited and write a checkpoint of its own.
    """
    if is_loader_worker:
        for signum in _WARNINGS:
            _signal.signal(signum, _signal.SIG_IGN)


def _shield_helpers(util: Any) -> None:
    """The warning would also kill multiprocessing's own helpers, and the fork server's workers
    end with it. Blocked, not ignored: the rank must not lose one that comes meanwhile.
    """
    start = util.spawnv_passfds

    def spawnv_passfds(path: object, args: list[object], passfds: object) -> object:
        is_helper = any(helper in str(args) for helper in _HELPERS)
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _WARNINGS if is_helper else ())
        try:
            return start(path, args, passfds)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    util.spawnv_passfds = spawnv_passfds
