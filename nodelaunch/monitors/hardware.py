"""A look at the node: its GPUs, the kernel's Xids, InfiniBand and disks. It blocks."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from nodelaunch.host.files import list_folder, read_text
from nodelaunch.host.programs import which
from nodelaunch.host.queries import ask
from nodelaunch.protocol.evidence import Checkup, Symptom
from nodelaunch.wording import amount, counted

_PROGRAMS_XIDS = (13, 31, 43)
_CONTAINED_XID = 94
_FATAL_XIDS = (48, 62, 64, 79, 95, 119, 120, 140, 143)
_XID = r"(?m)^\d+,(\d+),[^;\n]*;NVRM: Xid \(PCI:([0-9a-fA-F:]+)[.\d]*\): (\d+),? *(.*)"
_TOLD_BY_CUDA = r"uncorrectable (ECC|NVLink) error"
_LEAST_ROOM = 1 << 20


def look_at_node(
    environ: Mapping[str, str],
    nvidia_gpus: int,
    folders: Sequence[str],
    before: Checkup | None,
    error: str,
) -> Checkup:
    """`folders` are where the job writes, and `error` is that of the rank that has just failed."""
    root, old = environ.get("NODELAUNCH_SYSROOT", ""), before or Checkup()
    gpus, symptoms = _ask_nvidia_smi(environ, nvidia_gpus) if nvidia_gpus else ({}, [])
    if symptoms:  # one failed call, as on a node that is short of memory, condemns no GPU
        gpus, symptoms = _ask_nvidia_smi(environ, nvidia_gpus)
    known = dict(old.gpus) | gpus
    log = _read_kernel_log(root) if nvidia_gpus else ""
    xids = [
        (int(xid), address.lower(), text)
        for line, address, xid, text in re.findall(_XID, log)
        # Older ones are another job's, as are those of a GPU that is not ours.
        if before and int(line) > old.kernel_line and (address.lower() in known or not known)
    ]
    symptoms += dict.fromkeys(_judge_xid(*xid) for xid in xids[-8:])
    if not any(xid == _CONTAINED_XID for xid, _, _ in xids):
        symptoms += _find_memory_errors(gpus, dict(old.gpus), error)
    up = [port for port, state in _read_ports(root).items() if state == "ACTIVE"]
    # Most nodes have ports with no cable, so only one that was up can be down.
    symptoms += [Symptom("fault", f"InfiniBand port {p} is down") for p in old.ports if p not in up]
    symptoms += _find_full_disks(environ.get("TMPDIR") or "/tmp", folders)
    last_line = max(map(int, re.findall(r"(?m)^\d+,(\d+),", log)), default=old.kernel_line)
    return Checkup(tuple(symptoms), tuple(known.items()), tuple({*old.ports, *up}), last_line)


def _ask_nvidia_smi(
    environ: Mapping[str, str], expected: int
) -> tuple[dict[str, int], list[Symptom]]:
    if not which("nvidia-smi", environ):
        return {}, []
    query = [
        "--query-gpu=pci.bus_id,ecc.errors.uncorrected.volatile.total",
        "--format=csv,noheader",
    ]
    answer = ask(["nvidia-smi", *query], environ, timeout=None)  # the agent keeps the time
    rows = re.findall(r"(?m)^[0-9A-F]*([0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2})\.\d, (.*)", answer.out)
    gpus = {address.lower(): int(n) if n.isdecimal() else 0 for address, n in rows}
    if len(rows) >= expected or not (rows or answer.problem):  # some have no PCI address
        return gpus, []
    said = re.search(r"(?m)^(Unable|Failed|No devices|NVIDIA-SMI has).*", answer.out + answer.err)
    why = said[0][:200] if said else answer.problem
    text = f"nvidia-smi shows {len(rows)} of {counted(expected, 'GPU')}" + f" ({why})" * bool(why)
    return gpus, [Symptom("fatal" if rows or said else "note", text)]


def _find_memory_errors(
    gpus: Mapping[str, int], before: Mapping[str, int], error: str
) -> Iterator[Symptom]:
    for address, errors in gpus.items():
        if errors > before.get(address, 0):
            yield Symptom(
                "damage", f"GPU {address} has {counted(errors, 'uncorrectable ECC error')}"
            )
    if told := re.search(_TOLD_BY_CUDA, error):
        yield Symptom("damage", f"CUDA has reported an {told[0]}")


def _read_kernel_log(root: str) -> str:
    """Empty for most ordinary users."""
    records = []
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        undo.callback(os.close, fd := os.open(f"{root}/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK))
        while record := os.read(fd, 8192):  # one at a time, and EAGAIN after the last
            records.append(record)
    return b"".join(records).decode(errors="replace")


def _judge_xid(xid: int, address: str, said: str) -> Symptom:
    text = f"Xid {xid} on GPU {address} ({said[:160]})"
    if xid in _FATAL_XIDS:
        return Symptom("fatal", text)
    if xid in _PROGRAMS_XIDS:
        return Symptom("note", f"{text}, which is mostly the program's own fault")
    return Symptom("note", text + ", which a restart mends" * (xid == _CONTAINED_XID))


def _read_ports(root: str) -> dict[str, str]:
    base = f"{root}/sys/class/infiniband"
    return {
        f"{device}:{port}": read_text(f"{base}/{device}/ports/{port}/state").rpartition(" ")[2]
        for device in list_folder(base)
        for port in list_folder(f"{base}/{device}/ports")
    }


def _find_full_disks(temporary: str, others: Collection[str]) -> Iterator[Symptom]:
    """Only the temporary folder is surely this node's own. The others would be full on a spare."""
    seen = set()
    for folder in (temporary, *others):
        with contextlib.suppress(OSError):
            disk, device = os.statvfs(folder), os.stat(folder).st_dev
            room, has_no_inode = disk.f_bavail * disk.f_frsize, disk.f_files and not disk.f_favail
            if disk.f_blocks and (room < _LEAST_ROOM or has_no_inode) and device not in seen:
                seen.add(device)
                left = "no inodes" if has_no_inode else amount(room)
                level = "fault" if folder == temporary else "note"
                yield Symptom(level, f"the disk of {folder} is full ({left} free)")
