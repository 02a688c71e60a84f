"""The script of a rank under launch(). A copy of it runs beside the call, in that call's folder."""

from __future__ import annotations

import contextlib
import linecache
import os
import pickle
import sys
import traceback
from types import TracebackType

import cloudpickle

_FOLDER = os.path.dirname(__file__)


def _tell_error(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
    while at and at.tb_next and at.tb_frame.f_code.co_filename == __file__:
        at = at.tb_next
    text = "".join(traceback.format_exception(kind, error, at))
    sys.stderr.write(text)
    with contextlib.suppress(Exception), open(f"{_FOLDER}/error.{os.getpid()}", "wb") as file:
        pickle.dump(text.rstrip(), file)
        cloudpickle.dump(error, file)


def main() -> None:
    # Read now, as the function may change them.
    attempt = "-".join(os.environ[name] for name in ("TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"))
    path, value = f"{_FOLDER}/value.{attempt}.{os.environ['RANK']}", None
    sys.excepthook = _tell_error
    with open(f"{_FOLDER}/call", "rb") as call:
        sys.argv[:], cells = pickle.load(call)
        linecache.cache.update(cells)
        fn, args = pickle.load(call)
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
    main()
