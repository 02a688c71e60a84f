"""Pickles launch()'s function and arguments for the ranks."""

from __future__ import annotations

import functools
import importlib
import marshal
import operator
import os
import pickle
import sys
from multiprocessing.connection import Connection
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle


class ByName(pickle.Pickler):
    """As multiprocessing does, for ranks that run the caller's script again."""

    def reducer_override(self, value: object) -> Any:
        return _reduce_live(value) or NotImplemented


class ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.defined: dict[str, object] = {}  # what it has sent of __main__, by name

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
    if isinstance(value, Connection):  # or only its descriptor's number would travel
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
