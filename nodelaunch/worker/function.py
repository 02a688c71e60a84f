"""The script of a rank under launch(). A copy of it runs beside the call, in that call's folder."""

from __future__ import annotations

import contextlib
import linecache
import multiprocessing
import os
import pickle
import sys
import traceback
from types import TracebackType
from typing import Any

import cloudpickle

_FILE = __file__  # Python 3.14 deletes __file__ before it calls the excepthook.
_FOLDER = os.path.dirname(_FILE)
_defined: dict[str, object] = {}


def _tell_error(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
    while at and at.tb_next and at.tb_frame.f_code.co_filename == _FILE:
        at = at.tb_next
    text = "".join(traceback.format_exception(kind, error, at))
    sys.stderr.write(text)
    with contextlib.suppress(Exception), open(f"{_FOLDER}/error.{os.getpid()}", "wb") as file:
        pickle.dump(text.rstrip(), file)
        cloudpickle.dump(error, file)


def __getattr__(name: str) -> object:
    """So that pickle, as in torch.save, finds what the caller's __main__ had defined."""
    if name not in _defined:
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return _defined[name]


def _load_call() -> tuple[Any, Any]:
    with open(f"{_FOLDER}/call", "rb") as call:
        sys.argv[:], cells, callers_main, key = pickle.load(call)
        multiprocessing.current_process().authkey = key
        linecache.cache.update(cells)
        if callers_main:
            from multiprocessing.spawn import prepare

            prepare(callers_main)
        fn, args, defined = pickle.load(call)
    _defined.update(defined)
    return fn, args


def _run() -> None:
    # Read now, as the function may change them.
    attempt = "-".join(os.environ[name] for name in ("TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"))
    path, value = f"{_FOLDER}/value.{attempt}.{os.environ['RANK']}", None
    sys.excepthook = _tell_error
    fn, args = _load_call()
    try:
        value = fn(*args)
    except SystemExit as leaving:
        if leaving.code:
            raise
    try:
        pickled = cloudpickle.dumps(value)
    except Exception as error:
        sys.exit(f"nodelaunch: the function's result cannot be sent back ({error}); return another")
    with open(path, "wb") as file:
        file.write(pickled)


if __name__ == "__main__":
    _run()
elif __name__ == "__mp_main__":  # a process that a rank has spawned, such as a DataLoader worker
    _load_call()
