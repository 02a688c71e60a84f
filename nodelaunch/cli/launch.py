"""launch(): a function on every rank. worker/function.py is the other end."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import linecache
import marshal
import multiprocessing
import operator
import os
import pickle
import shutil
import site
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.spawn import get_preparation_data
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO, TypeVar

import cloudpickle

from nodelaunch.cli.launcher import error_for, run_launcher
from nodelaunch.control.causes import Cause
from nodelaunch.errors import LaunchError
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.options import Value

T = TypeVar("T")
_PROGRAM = Path(__file__).parent.parent / "worker/function.py"
_OF_A_SCRIPT = ("module", "no_python", "run_path")


def launch(
    fn: Callable[..., T],
    args: Sequence[object] = (),
    nproc_per_node: int | str | None = None,
    **flags: Value,
) -> dict[int, T]:
    """Call `fn(*args)` on each of this node's ranks, and return the results by rank. `flags` are
    the agent's, as in max_restarts=3.

    Raises RankError with the first cause if the job fails, and LaunchError if it cannot start.
    Whatever ends the call, KeyboardInterrupt included, nothing of the job is left running.
    """
    return call_on_ranks(fn, args, {**flags, "nproc_per_node": nproc_per_node})


def call_on_ranks(
    fn: Callable[..., T], args: Sequence[object], flags: Mapping[str, Value], as_spawn: bool = False
) -> dict[int, T]:
    """`as_spawn` has each rank run the caller's guarded script again, as multiprocessing does."""
    if "nprocs" in flags or "num_processes" in flags:
        raise LaunchError("the number of ranks is nproc_per_node here; rename the keyword")
    if not callable(fn):
        raise LaunchError(f"fn is a function, and not {type(fn).__name__}; write launch(fn, args)")
    if isinstance(args, str | bytes) or not isinstance(args, Sequence):
        raise LaunchError(f"args is a tuple, and not {type(args).__name__}; write (value,)")
    for name in flags.keys() & {*_OF_A_SCRIPT, "dry_run", "json"}:
        raise LaunchError(f"launch runs a function, and has no flag {name}; drop it")
    values = {**flags, **dict.fromkeys(_OF_A_SCRIPT, False)}
    with tempfile.TemporaryDirectory(prefix="nodelaunch-", ignore_cleanup_errors=True) as folder:
        program = shutil.copy(_PROGRAM, f"{folder}/nodelaunch_call.py")
        spec = Spec.from_values(values, [program, _name_of(fn)])
        _write_call(Path(folder, "call"), fn, args, as_spawn)
        if cause := run_launcher(spec, folder, _own_import_path()):
            raise _with_exception(cause, Path(folder))
        return _read_results(Path(folder))


def _name_of(fn: object) -> str:
    """By which a snapshot folder knows its owner."""
    fn = getattr(fn, "func", fn)
    module = getattr(fn, "__module__", "")
    if module == "__main__":
        module = os.path.basename(getattr(sys.modules[module], "__file__", module))
    return f"{module}:{getattr(fn, '__qualname__', type(fn).__qualname__)}"


def _write_call(
    path: Path, fn: Callable[..., object], args: Sequence[object], as_spawn: bool
) -> None:
    # A notebook's cells are in no file, and a traceback would lack their lines.
    cells = {n: entry for n, entry in list(linecache.cache.items()) if entry[1:2] == (None,)}
    with path.open("wb") as file, _by_value_if_a_test(fn):
        key = bytes(multiprocessing.current_process().authkey)  # for a Manager's objects
        pickle.dump((sys.argv, cells, _main_to_run() if as_spawn else None, key), file)
        try:
            if as_spawn:
                ByName(file).dump((fn, tuple(args), {}))
            else:
                pickler = ByValue(file)
                # `defined` is last, so it is filled by the time that it is pickled.
                pickler.dump((fn, tuple(args), pickler.defined))
        except OSError:
            raise
        except Exception as error:
            problem = f"fn, its args or a global that it uses cannot be sent to the ranks ({error})"
            fix = "make such an object inside fn"
            if "through inheritance" in str(error):
                fix = "take it from multiprocessing.Manager(), as in Manager().Queue()"
            raise LaunchError(f"{problem}; {fix}") from error


def _main_to_run() -> dict[str, str]:
    return {key: v for key, v in get_preparation_data("").items() if key.startswith("init_main")}


@contextlib.contextmanager
def _by_value_if_a_test(fn: object) -> Iterator[None]:
    """Pytest can load a test's module by its path, and a rank would not find it by its name."""
    module = inspect.getmodule(getattr(fn, "func", fn))
    with contextlib.ExitStack() as undo:
        if module and type(module.__loader__).__module__.startswith("_pytest"):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _own_import_path() -> list[str]:
    """What this program has, and a fresh interpreter would not."""
    standard = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    folders = dict.fromkeys(os.path.abspath(entry) for entry in sys.path)
    return [f for f in folders if os.path.exists(f) and not f.startswith(standard) and ":" not in f]


def _read_results(folder: Path) -> dict[int, Any]:
    """A failed attempt may have left the results of ranks that the last one did not have."""
    paths = sorted(folder.glob("value.*"), key=lambda path: path.stat().st_mtime_ns)
    last = {int(path.suffix[1:]): path for path in paths if path.stem == paths[-1].stem}
    return {rank: pickle.loads(last[rank].read_bytes()) for rank in sorted(last)}


def _with_exception(cause: Cause, folder: Path) -> LaunchError:
    exception = None
    # It may not have been an exception, or not one that can be rebuilt.
    with contextlib.suppress(Exception), open(folder / f"error.{cause.pid}", "rb") as file:
        # The report's copy of the traceback may be cut short.
        cause = cause._replace(error=pickle.load(file))
        exception = pickle.load(file)
    error = error_for(cause)
    error.__cause__ = exception
    return error


class ByName(pickle.Pickler):
    """As multiprocessing does, for ranks that run the caller's script again."""

    def reducer_override(self, value: object) -> Any:
        return _reduce_live(value) or NotImplemented


class ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        # The objects of __main__ that have been pickled, by name.
        self.defined: dict[str, object] = {}

    def reducer_override(self, value: object) -> object:
        # Cloudpickle drops the name of a function's file, and a traceback then shows no lines.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # It knows only plain modules, and torch.backends.cudnn and the like have their own classes.
        if issubclass(type(value), ModuleType) and type(value) is not ModuleType:
            for name, module in list(sys.modules.items()):
                if module is value:
                    return importlib.import_module, (name,)
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            self.defined.setdefault(value.__qualname__, value)
        return _reduce_live(value) or super().reducer_override(value)


def _reduce_live(value: Any) -> tuple[object, ...] | None:
    """A tensor in shared memory stays shared: the ranks map the file that this process holds."""
    if isinstance(value, Connection):  # A plain pickle would carry only the descriptor's number.
        raise RuntimeError("a Pipe's end can only be shared through inheritance")
    if not hasattr(torch := sys.modules.get("torch"), "UntypedStorage") or not torch:
        return None
    if isinstance(value, torch.TypedStorage):
        storage = value._untyped_storage
        typed = {"wrap_storage": storage, "dtype": value.dtype, "_internal": True}
        is_shared = _reduce_live(storage)
        return (functools.partial(torch.TypedStorage, **typed), ()) if is_shared else None
    is_on_cpu = isinstance(value, torch.UntypedStorage) and value.device.type == "cpu"
    if not (is_on_cpu and value.is_shared() and value.nbytes()):
        return None
    if not (path := getattr(value, "filename", None)) or not os.path.isfile(path):
        path = f"/proc/{os.getpid()}/fd/{value._share_fd_cpu_()[0]}"
    return operator.methodcaller("from_file", path, True, value.nbytes()), (torch.UntypedStorage,)
