"""torch.compile inside a rank: notes of its caches and locks, and a standby's probes.

Each note in the rank's file is a kind, a stamp and a path. warm/compilenotes.py reads them.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

INDUCTOR, TRITON = "inductor", "triton"  # The path is that cache's folder.
CPP = "cpp"  # Inductor has made kernels for the CPU.
LOCK = "lock"


def lock_stamp(found: os.stat_result) -> str:
    """Tells a lock file from a later one under the same name."""
    return f"{found.st_ino}-{found.st_mtime_ns}"


class CompileNotes:
    def __init__(self, state_file: str) -> None:
        self._file = f"{state_file}.compiles"
        self._noted: set[tuple[str, str, str]] = set()
        self.patches = {
            "torch._inductor.codecache": self._watch_inductor,
            "triton.runtime.cache": self._watch_triton,
            "torch.utils.file_baton": self._watch_locks,
        }

    def _watch_inductor(self, codecache: Any) -> None:
        """Inductor asks for a path whenever it writes code, and also when it finds it cached."""
        if not (original := getattr(codecache, "get_path", None)):
            return

        def get_path(*args: Any, **kwargs: Any) -> Any:
            path = original(*args, **kwargs)
            # Inductor has set the variable by now, if the user has not.
            self._note(INDUCTOR, folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
            if "cpp" in str(args[1:2]):
                self._note(CPP, folder)
            return path

        codecache.get_path = get_path

    def _watch_triton(self, cache: Any) -> None:
        if not (kind := getattr(cache, "FileCacheManager", None)):
            return
        original = kind.__init__

        def __init__(manager: Any, key: str, *args: Any, **kwargs: Any) -> None:
            original(manager, key, *args, **kwargs)
            if not (any(args) or any(kwargs.values())):  # Those ask for a folder of dumps.
                self._note(TRITON, os.path.dirname(getattr(manager, "cache_dir", "")))

        kind.__init__ = __init__

    def _watch_locks(self, file_baton: Any) -> None:
        """The lock of torch.utils.cpp_extension is a file, which outlives a rank that is killed."""
        original = file_baton.FileBaton.try_acquire

        def try_acquire(baton: Any) -> Any:
            if (has_it := original(baton)) and (fd := getattr(baton, "fd", None)):
                self._note(LOCK, os.fspath(baton.lock_file_path), lock_stamp(os.fstat(fd)))
            return has_it

        file_baton.FileBaton.try_acquire = try_acquire

    def _note(self, kind: str, path: str, stamp: str = "") -> None:
        if path and (kind, path, stamp) not in self._noted:
            self._noted.add((kind, path, stamp))
            try:
                with open(self._file, "ab") as file:
                    file.write(os.fsencode(f"{kind} {stamp} {os.path.abspath(path)}\0"))
            except OSError:  # The rank matters more than its cache.
                pass


def probe_compiler(kinds: Collection[str]) -> None:
    """For a standby whose rank has compiled: what Inductor does before its first kernel, even with
    a full cache. Each result is kept by its arguments, so other settings only make it unused.
    """
    if not (kinds and (codecache := sys.modules.get("torch._inductor.codecache"))):
        return
    try:
        codecache.torch_key()  # A hash of torch's source.
        if CPP in kinds:
            # This tries the CPU's vector instructions, and precompiles the kernels' header. The
            # kernel itself is only built when the result is called.
            codecache.CppPythonBindingsCodeCache.load_pybinding_async([], "")
            sys.modules["torch._inductor.cpu_vec_isa"].valid_vec_isa_list.cache_clear()
    except Exception:  # All of this is private to torch. The rank can do it for itself.
        pass
