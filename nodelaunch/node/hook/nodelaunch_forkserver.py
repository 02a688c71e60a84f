"""--preload: imports modules once, then forks ranks. node/preload.py is the other end.

The server is `python -u script` itself, held up in sitecustomize before the script is opened. A
forked rank simply returns from there, and the interpreter goes on to run the script as it always
does. That is why __main__, tracebacks, atexit and exit codes need no imitation.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def serve(settings: dict[str, Any]) -> None:
    """Returns only in a new rank."""
    line = socket.socket(fileno=settings["fd"])
    line.set_inheritable(False)
    problem = _import(settings["modules"], settings["per_rank"], line) or _fork_hazard()
    _send(line, unsafe=problem)
    if problem:
        os._exit(0)
    gc.freeze()  # or each rank's first full collection would copy every page
    # Slurm signals every process of a step. Only the supervisor ends this one.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        # Ranks are forked by a go-between. When it exits, the supervisor inherits them.
        server, go_between = os.getpid(), os.fork()
        if go_between == 0:
            _die_with(server)
            _become_rank(*_fork_ranks(line), settings["supervisor"])
            return
        if os.waitpid(go_between, 0)[1]:
            os._exit(1)
        _send(line, handed_over=True)


def _send(line: socket.socket, **message: object) -> None:
    line.send(json.dumps(message).encode())


def _import(modules: Sequence[str], per_rank: Sequence[str], line: socket.socket) -> str | None:
    """Returns a reason not to fork, if the imports give one."""
    readers: list[str] = []
    kind = type(os.environ)
    original: Any = kind.__getitem__

    def watched(environ: object, name: str) -> object:
        if name in per_rank:
            readers.append(f"importing {module} reads {name}, which differs from rank to rank")
        return original(environ, name)

    as_module = sys.argv[0] == "-m"
    home = os.getcwd() if as_module else os.path.dirname(os.path.realpath(sys.argv[0]))
    sys.path.insert(0, home)  # as it will be for the script
    nvml_check = "PYTORCH_NVML_BASED_CUDA_CHECK"  # is_available() then leaves CUDA alone
    added = nvml_check not in os.environ
    os.environ.setdefault(nvml_check, "1")
    setattr(kind, "__getitem__", watched)  # noqa: B010
    for module in modules:
        try:
            __import__(module)
        except BaseException as error:
            _fail(line, module, error)
    setattr(kind, "__getitem__", original)  # noqa: B010
    sys.path.remove(home)
    if added:
        os.environ.pop(nvml_check, None)
    return readers[0] if readers else None


def _fail(line: socket.socket, module: str, error: BaseException) -> NoReturn:
    import traceback

    frames = traceback.extract_tb(error.__traceback__)[1:]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    _send(line, failed=f"cannot import {module}: {type(error).__name__}: {error}{where}"[:4000])
    os._exit(1)


def _fork_hazard() -> str | None:
    torch = sys.modules.get("torch")
    trial = os.fork()
    if trial == 0:
        os._exit(bool(torch and getattr(torch.cuda, "_is_in_bad_fork", bool)()))
    bad_fork = os.waitpid(trial, 0)[1]
    files = {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
    if bad_fork or files & {"/dev/nvidia-uvm", "/dev/kfd"}:
        return "an import has initialised the GPU runtime"
    # Counted after a fork, because OpenBLAS and its like end their threads for one.
    for _ in range(50):
        if len(os.listdir("/proc/self/task")) == 1:
            return None
        signal.sigtimedwait((), 0.002)  # a thread that has been joined is listed a moment longer
    return "an import has started threads, which a fork would lose"


def _die_with(parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _fork_ranks(line: socket.socket) -> tuple[int, int, list[int]]:
    """Fork a rank for each request, and exit after the last. Returns in the ranks."""
    while True:
        message, fds, _, _ = socket.recv_fds(line, 16, 5)
        if message != b"rank":
            os._exit(0 if message else 1)
        pid = os.fork()
        if pid == 0:
            line.close()
            return fds[0], fds[1], fds[2:]
        os.setpgid(pid, pid)
        for fd in fds:
            os.close(fd)
        _send(line, pid=pid)


def _become_rank(request_fd: int, gate: int, stdio: list[int], supervisor: int) -> None:
    with open(request_fd) as file:
        request = json.load(file)
    for target, fd in enumerate(stdio):
        os.dup2(fd, target)
        os.close(fd)
    # The gate opens once the supervisor is our parent. Armed any sooner, PDEATHSIG would fire
    # when the go-between exits.
    if not os.read(gate, 1):
        os._exit(1)
    os.close(gate)
    _die_with(supervisor)

    os.environ.update(request["env"])
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] = request["arguments"]
    sys.argv[1:] = request["arguments"]
    _reopen_stdin()
    _reseed()
    _skip_inherited_destructors()
    importlib.invalidate_caches()  # files may have come since the server started
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _reopen_stdin() -> None:
    """The old object remembers what kind of file it had."""
    old = sys.stdin
    new = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)  # noqa: SIM115
    new.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = new  # type: ignore[misc]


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
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
