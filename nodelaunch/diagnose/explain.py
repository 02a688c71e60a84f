"""What a failure means and what to do next, as far as the evidence shows."""

import os
import re
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nodelaunch.control.causes import Cause
from nodelaunch.spec.machine import is_loopback
from nodelaunch.spec.world import World
from nodelaunch.system.memory import Memory
from nodelaunch.system.rank import RankEnd
from nodelaunch.wording import amount, name_ranks, signal_name

_PATTERNS = (
    (
        r"CUDA out of memory|HIP out of memory|CUDA error: out of memory|torch\.OutOfMemoryError",
        "The GPU's memory ran out. Lower the batch size, or see with nvidia-smi whether another "
        "process holds some of it.",
    ),
    (
        r"EADDRINUSE|[Aa]ddress already in use",
        "A port is in use. If it is the master's, choose another with --master_port; ss -tlpn "
        "shows who has it.",
    ),
    (
        r"(unrecognized arguments|[Nn]o such option|[Uu]nknown|not used by)\b.*--local_rank",
        "The script rejects the --local_rank argument that DeepSpeed's launcher passes. Add "
        "--no_local_rank, and read LOCAL_RANK from the environment.",
    ),
    (
        r"bdb\.BdbQuit",
        "A debugger was quit, or found no input. Only one rank has stdin: choose it with "
        "--stdin_rank.",
    ),
    (
        r"EOFError: EOF when reading a line",
        "The rank asked for input, and stdin had none. Only one rank has stdin (--stdin_rank), and "
        "none on another host or under Slurm: read on rank 0 and broadcast, or pass an argument.",
    ),
)


class FailureContext(NamedTuple):
    world: World
    before: Memory  # when the ranks started
    after: Memory  # at the first failure


def explain(cause: Cause, ranks: Sequence[RankEnd], evidence: FailureContext) -> Cause:
    notes = [note for pattern, note in _PATTERNS if re.search(pattern, cause.error)]
    if culprit := next((rank for rank in ranks if rank.rank == cause.rank), None):
        notes += _about_signal(culprit, cause.error, evidence)
    notes += _about_import(cause.error)
    notes += _about_loopback(cause, evidence.world)
    if cause.secondhand:
        notes.append(_about_lost_peer(cause, ranks, evidence.world))
    return cause._replace(notes=(*cause.notes, *notes))


def _about_signal(rank: RankEnd, error: str, evidence: FailureContext) -> Iterator[str]:
    signum = -rank.code if rank.code and rank.code < 0 and -rank.code not in rank.sent else None
    worker = re.search(r"DataLoader worker .* killed by signal: (Killed|Bus error)", error)
    if worker:
        signum = signal.SIGKILL if worker[1] == "Killed" else signal.SIGBUS
    if signum == signal.SIGKILL:
        yield _about_sigkill(rank, evidence)
    elif signum == signal.SIGBUS or "insufficient shared memory" in error:
        free, size = evidence.after.shm_free, evidence.after.shm_size
        yield (
            f"SIGBUS means that a mapped file had no room, or was cut short. /dev/shm has "
            f"{amount(free)} free of {amount(size)}; if the job needs more, enlarge it "
            "(docker run --shm-size) or use fewer DataLoader workers."
        )
    elif signum == signal.SIGABRT and _is_abort_at_exit(error):
        yield (
            "The script had ended, and a native thread aborted while Python shut down. Gloo's "
            "threads can: call torch.distributed.destroy_process_group() at the script's end."
        )
    elif signum in (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE):
        what = "aborted" if signum == signal.SIGABRT else "crashed"
        stack = " The Python stack above shows the call into it." if 'File "' in error else ""
        yield f"Native code {what}.{stack} For native frames, enable core files (ulimit -c)."
    elif signum:
        yield (
            f"{signal_name(signum)} ({signal.strsignal(signum)}) ends a process that has no "
            "handler for it. Unless it was sent to the launcher too, it came from the rank "
            "itself, a user, a limit or the scheduler."
        )


def _is_abort_at_exit(error: str) -> bool:
    """Python ends a thread that asks for the GIL too late, and C++ takes that for a fault."""
    signs = ("terminate called without an active exception", "(most recent call first)")
    return all(sign in error for sign in signs) and 'File "' not in error


def _about_sigkill(rank: RankEnd, evidence: FailureContext) -> str:
    before, after = evidence.before, evidence.after
    if after.oom_kills is None or before.oom_kills is None:
        return (
            "nodelaunch did not send it. No OOM counter can be read here; see in dmesg whether "
            "the host ran out of RAM (not GPU memory)."
        )
    if after.oom_kills == before.oom_kills:
        return (
            "Neither nodelaunch nor the kernel's OOM killer sent it. Look for a user, the "
            "scheduler, or a daemon such as systemd-oomd."
        )
    limit = f", and the cgroup's limit is {amount(after.limit)}" if after.limit else ""
    return (
        f"nodelaunch did not send it. The kernel's OOM killer struck during this run: oom_kill in "
        f"{after.counter} rose from {before.oom_kills} to {after.oom_kills}. That is host RAM, "
        f"not GPU memory. The rank's peak was {amount(rank.peak_memory)}{limit}. Ask for more "
        "memory, or use fewer DataLoader workers."
    )


def _about_import(error: str) -> Iterator[str]:
    for name in re.findall(r"ModuleNotFoundError: No module named '(\w+)[\w.]*'", error)[-1:]:
        if os.path.isdir(name) or os.path.isfile(f"{name}.py"):
            yield (
                f"{name} is in the current folder, but Python looks in the script's; deepspeed "
                "adds the current one. Set PYTHONPATH=$PWD, or start the script with --module."
            )


def _about_loopback(cause: Cause, world: World) -> Iterator[str]:
    if world.nodes == 1:
        return
    if not re.search(r"client socket|init_process_group|connectFullMesh", cause.error):
        return
    if is_loopback(world.master_addr):
        yield (
            f"The master address {world.master_addr} is a loopback address, which other hosts "
            "cannot reach. Give node 0's network address with --master_addr."
        )
    elif given := re.search(r"(?:remote=|connect )\[(127\.[0-9.]+|::1)\]", cause.error):
        yield (
            f"A rank gave its peers the loopback address {given[1]}, which its host name resolves "
            "to. Set GLOO_SOCKET_IFNAME to the network's interface, or correct /etc/hosts."
        )


def _about_lost_peer(cause: Cause, ranks: Sequence[RankEnd], world: World) -> str:
    early = [r.rank for r in ranks if r.code == 0 and not r.sent and r.rank != cause.rank]
    lost = "This error only says that a peer was lost or late."
    if early:
        return f"{lost} Note that {name_ranks(early)} had exited with code 0, perhaps too soon."
    if world.size > len(ranks):
        return f"{lost} The cause may be on another node."
    return f"{lost} No other rank failed; --hang_timeout shows where ranks are stuck."
