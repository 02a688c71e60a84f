"""--preload: imports modules once, then forks standbys. warm/preload.py is the other end.

An import may do what forked ranks cannot share, and it cannot be undone. So the server keeps a
copy of itself from before each listed module, which takes over when that happens. The module is
then left to the ranks.
"""

from __future__ import annotations

import ctypes
import gc
import os
import signal
import sys
import tempfile
import time

from . import process
from .line import Line
from .watching import ALL, keeps_environment, watch_loads, watch_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any, NoReturn

    from .line import Message
    from .watching import Load

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class ForkServer:
    def __init__(self, line: Line) -> None:
        self._line, self._supervisor = line, os.getppid()
        self._settings, _ = line.receive()
        self._module = ""  # The listed module that is being imported.
        self._loading: list[str] = []  # All modules that are being loaded, outermost first.
        # The modules that were loading when something listed os.environ.
        self._listers: set[str] = set()
        # The server's spare copy: its pid, and the pipe to it.
        self._copy: tuple[int, int] | None = None
        self._temporary_files: list[str] = []
        self._argvs = [sys.argv]  # Every list that has been sys.argv, as a module may keep one.
        self._files = process.open_files()

    def run(self, await_rank: Callable[[Line], None]) -> None:
        """Returns only in a rank. Each forked process calls `await_rank` with its own line."""
        as_module = sys.argv[0] == "-m"
        home = os.getcwd() if as_module else os.path.dirname(os.path.realpath(sys.argv[0]))
        sys.path.insert(0, home)  # as it will be for the script
        self._undoings = self._watch()
        with process.RareCollections():
            self._import_modules()
        await_rank(self._serve())
        sys.path.remove(home)

    def _import_modules(self) -> None:
        for module in self._settings["modules"]:
            self._module = module
            if self._take_copy():  # The import has failed in the server that this copy replaces.
                continue
            try:
                __import__(self._module)
            except BaseException as error:
                self._fail(error)
            if hazard := self._find_hazard() or self._find_open_file():
                self._retreat(hazard)

    def _watch(self) -> list[Callable[[], object]]:
        per_rank = self._settings["per_rank"]
        make_folder, make_file = tempfile.mkdtemp, tempfile.mkstemp

        def on_read(name: str) -> None:
            if name == ALL:
                self._listers.update(self._loading)
            elif name in per_rank:
                self._retreat(f"reads {name}, which differs from rank to rank")

        def on_mkdtemp(*args: Any, **options: Any) -> Any:
            if self._copy:  # A module may have kept this function, and call it in a rank.
                self._retreat("makes a temporary folder")
            return make_folder(*args, **options)

        def on_mkstemp(*args: Any, **options: Any) -> Any:
            made = make_file(*args, **options)
            self._temporary_files.append(made[1])
            return made

        # So that a copy of os.environ shows itself. Native code sees none of these.
        hidden: Any = os.environ
        hidden._data.update(dict.fromkeys(map(os.fsencode, per_rank), b""))
        tempfile.mkdtemp, tempfile.mkstemp = on_mkdtemp, on_mkstemp
        undoings: list[Callable[[], object]] = [
            watch_loads(self._around_load),
            watch_variables(on_read, before_fork=True),
            lambda: setattr(tempfile, "mkdtemp", make_folder),
            lambda: setattr(tempfile, "mkstemp", make_file),
            lambda: [hidden._data.pop(os.fsencode(name), None) for name in per_rank],
        ]
        if self._settings["argv_differs"]:
            undoings.append(_watch_arguments(lambda: self._copy and self._retreat(_READS_ARGV)))
            self._argvs.append(sys.argv)
        return undoings

    def _around_load(self, spec: ModuleSpec, load: Load) -> object:
        self._loading.append(spec.name)
        try:
            module = load(spec)
        finally:
            self._loading.pop()
        # At once, since the ranks wait, and the rest of the import would be thrown away.
        if len(process.threads()) > 1 and (hazard := self._find_hazard()):
            self._retreat(hazard)
        return module

    def _find_hazard(self) -> str:
        if process.has_opened_gpu():
            return "initialises the GPU runtime"
        if keeps_environment(self._listers):
            return "keeps a copy of the environment"
        if set(process.children()) - {self._copy and self._copy[0]}:
            return "starts a process"
        if len(process.threads()) > 1:  # OpenBLAS and its like end their threads for a fork
            if (trial := os.fork()) == 0:
                os._exit(0)
            os.waitpid(trial, 0)
        for _ in range(50):
            if len(process.threads()) == 1:
                return ""
            time.sleep(0.002)  # a thread that has been joined is listed a moment longer
        return "starts a thread, which a fork would lose"

    def _find_open_file(self) -> str:
        own = {os.readlink(f"/proc/self/fd/{self._copy[1]}")} if self._copy else set()
        opened = process.open_files() - self._files - own
        opened |= set(filter(os.path.exists, self._temporary_files))
        shared = [file for file in opened if not file.startswith("/dev/") or "/shm/" in file]
        return f"keeps {min(shared)} open, which the ranks would share" if shared else ""

    def _take_copy(self) -> bool:
        """Returns True in the copy, once it has taken over."""
        self._dismiss_copy()
        server, (reader, writer) = os.getpid(), os.pipe()
        if pid := os.fork():
            os.close(reader)
            self._copy = pid, writer
            return False
        os.close(writer)
        why = os.read(reader, 4096).decode() or "ends the process"
        os.close(reader)
        _die_with(self._supervisor, after=server)
        self._line.send(successor=os.getpid(), left_out=f"importing {self._module} {why}")
        return True

    def _dismiss_copy(self) -> None:
        if self._copy:
            (pid, writer), self._copy = self._copy, None
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            os.close(writer)

    def _retreat(self, why: str) -> NoReturn:
        assert self._copy
        os.write(self._copy[1], why.encode(errors="replace")[:4000])
        for file in filter(os.path.exists, self._temporary_files):
            os.unlink(file)
        for child in set(process.children()) - {self._copy[0]}:
            os.kill(child, signal.SIGKILL)
        os._exit(0)

    def _fail(self, error: BaseException) -> NoReturn:
        import traceback

        frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if f.filename[0] != "<"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        problem = f"cannot import {self._module}: {type(error).__name__}: {error}{where}"
        self._dismiss_copy()
        self._line.send(failed=problem[:4000])
        os._exit(1)

    def _serve(self) -> Line:
        """Returns only in a standby, with its own line to the supervisor."""
        self._dismiss_copy()
        for undo in self._undoings:
            undo()
        self._line.send(ready=True)
        gc.freeze()  # or each rank's first full collection would copy every page
        # Slurm signals every process of a step. Only the supervisor ends this one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # Standbys are forked by a go-between. When it exits, the supervisor inherits them.
        server = os.getpid()
        while go_between := os.fork():
            if os.waitpid(go_between, 0)[1]:
                os._exit(1)
            self._line.send(handed_over=True)
        _die_with(server)
        go_between, (gone, alive) = os.getpid(), os.pipe()
        request, (line, *stdio) = self._fork_standbys()
        os.close(alive)
        os.read(gone, 1)  # Wait for the go-between's exit. Polling by hundreds would starve it.
        os.close(gone)
        # Armed any sooner, PDEATHSIG would fire when the go-between exits.
        _die_with(self._supervisor, after=go_between)
        _become_standby(request, stdio)
        for argv in self._argvs:
            argv[:] = sys.argv
        return Line(line)

    def _fork_standbys(self) -> tuple[Message, list[int]]:
        """Fork one for each request, and exit after the last. Returns in the standbys."""
        while True:
            request, fds = self._line.receive()
            if not fds:
                os._exit(0 if request else 1)
            pid = os.fork()
            if pid == 0:
                self._line.close()
                return request, fds
            os.setpgid(pid, pid)
            for fd in fds:
                os.close(fd)
            self._line.send(pid=pid)


_READS_ARGV = "reads sys.argv, which differs from rank to rank"


def _watch_arguments(on_read: Callable[[], object]) -> Callable[[], None]:
    """Call `on_read` before anything but the script's name is read. Returns the undoing."""

    def watched(name: str) -> Callable[..., object]:
        def method(self: list[str], *args: object) -> object:
            if name != "__getitem__" or args != (0,):
                on_read()
            return getattr(list, name, lambda *_: NotImplemented)(self, *args)

        return method

    names: tuple[str, ...] = (
        "__getitem__",
        "__iter__",
        "__contains__",
        "__repr__",
        "copy",
        "index",
        "count",
    )
    names += ("__add__", "__radd__")
    plain = sys.argv
    sys.argv = type("list", (list,), {name: watched(name) for name in names})(plain)
    return lambda: setattr(sys, "argv", plain)


def _die_with(parent: int, after: int = 0) -> None:
    while os.getppid() == after:
        time.sleep(0.001)
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _become_standby(request: Message, stdio: list[int]) -> None:
    """Become what a fresh standby for this rank would be."""
    process.take_stdio(stdio)
    os.environ.update(request["env"])
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    if (arguments := request["arguments"]) is not None:
        sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] = sys.argv[1:] = arguments
    _reseed()
    _skip_inherited_destructors()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _skip_inherited_destructors() -> None:
    """libtorch's static destructors take 0.2 s, while all other ranks wait to restart.

    C exit handlers run last to first. So Python's shutdown, and whatever this rank registers from
    now on, runs as usual; then C's files are flushed, and it exits before the server's handlers.
    """
    if hasattr(_libc, "on_exit"):
        _libc.on_exit(_libc._exit, None)
        _libc["__cxa_atexit"](_libc.fflush, None, None)


def _reseed() -> None:
    """Python's own `random` does this by itself at a fork."""
    if hasattr(numpy_random := sys.modules.get("numpy.random"), "seed"):
        numpy_random.seed()  # type: ignore[union-attr]
    if hasattr(torch := sys.modules.get("torch"), "default_generator"):
        torch.default_generator.seed()  # type: ignore[union-attr]
