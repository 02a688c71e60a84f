"""Keeps a rank that uses `snapshot.State` alive for a last save, where a signal would kill it.

A scheduler sends SIGTERM to every process of a job, and not only to the launcher. So the first one
is only noted, and the agent sends a second when the save is done (pacedranks.py). A handler of the
script's own, set earlier or later, is left alone.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading

from nodelaunch.snapshot.sharedflags import SharedFlags, Sigterm
from nodelaunch.system.processes import catches


class DeferredSignals:
    def __init__(self, flags: SharedFlags, local_rank: int) -> None:
        self._flags, self._local_rank = flags, local_rank
        self._ours: list[int] = []
        if threading.current_thread() is not threading.main_thread():
            return  # Only the main thread may set a handler.
        for signum in (signal.SIGUSR1, signal.SIGUSR2):  # A warning goes to the agent as well.
            if _would_kill(signum):
                self._take(signum)
        libc = ctypes.CDLL(None)
        if _would_kill(signal.SIGTERM) and hasattr(libc, "sysv_signal"):
            self._take(signal.SIGTERM)
            # Python runs no handler while a rank waits in a collective. With sysv_signal, the
            # kernel drops the handler at the first SIGTERM, so the second kills even such a rank.
            libc.sysv_signal.restype = ctypes.c_void_p
            handler = libc.sysv_signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))
            libc.sysv_signal(signal.SIGTERM, ctypes.c_void_p(handler))
            flags.set_sigterm(local_rank, Sigterm.DEFERRED)
        os.register_at_fork(after_in_child=self._give_back)

    def check(self) -> None:
        """The script may have set a handler of its own since the last call."""
        is_deferred = self._flags.sigterm(self._local_rank) == Sigterm.DEFERRED
        if is_deferred and not self._is_ours(signal.SIGTERM):
            self._flags.set_sigterm(self._local_rank, Sigterm.NOT_OURS)

    def _take(self, signum: int) -> None:
        signal.signal(signum, self._on_signal)
        self._ours.append(signum)

    def _is_ours(self, signum: int) -> bool:
        return signal.getsignal(signum) == self._on_signal

    def _on_signal(self, signum: int, _: object) -> None:
        # A later handler may call this one in passing, and must then stay.
        if signum == signal.SIGTERM and self._is_ours(signum):
            self._flags.set_sigterm(self._local_rank, Sigterm.RECEIVED)
            signal.signal(signum, signal.SIG_DFL)

    def _give_back(self) -> None:
        for signum in filter(self._is_ours, self._ours):
            signal.signal(signum, signal.SIG_DFL)


def _would_kill(signum: int) -> bool:
    """Python does not know of a handler that faulthandler or native code has set."""
    return signal.getsignal(signum) == signal.SIG_DFL and not catches(os.getpid(), signum)
