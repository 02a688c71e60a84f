"""Whether a node is fit for the next attempt: checkups of its GPUs, the kernel's Xids, InfiniBand
and disks, and the user's --health_check. A checkup blocks, so it runs in the background.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from nodelaunch.control.evidence import Checkup, Symptom
from nodelaunch.control.lastwords import last_words
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine, find_gpu
from nodelaunch.system.feature import NodeJob
from nodelaunch.system.files import list_folder, read_text
from nodelaunch.system.programs import ProgramOutput, ask, which
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import in_background, spawn
from nodelaunch.system.tree import nameless_file
from nodelaunch.wording import amount, counted, describe_exit

_PROGRAMS_XIDS = (13, 31, 43, 109)
_FOLLOWING_XID = 45  # This Xid only follows another one, once for each channel.
_CONTAINED_XID = 94
_FATAL_XIDS = (46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158)
_NVLINK_XIDS = range(144, 151)  # each says whether it is fatal
_ACTION_XID = 154  # This Xid names the recovery that an earlier one calls for.
# Their text matters. Of any other Xid, one for each GPU is enough.
_TELLING_XIDS = (*_NVLINK_XIDS, _ACTION_XID)
_MOST_XIDS = 8
_ADDRESS = r"[0-9A-F]*([0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2})\.\d"
_OUT_OF_ORDER = {
    "[GPU requires reset]": "fatal",
    "[GPU is lost]": "fatal",
    "[Unknown Error]": "damage",
}
_XID = r"(?m)^\d+,(\d+),[^;\n]*;NVRM: Xid \(PCI:([0-9a-fA-F:]+)[.\d]*\): (\d+),? *(.*)"
_TOLD_BY_CUDA = r"uncorrectable (ECC|NVLink) error"
_LEAST_ROOM = 1 << 20
_LONGEST = 30.0  # without persistence mode, nvidia-smi takes seconds for each GPU


def look_at_node(
    environ: Mapping[str, str],
    nvidia_gpus: int,
    folders: Sequence[str],
    before: Checkup | None,
    error: str,
    others: Mapping[int, str] = {},
) -> Checkup:
    """`folders` are where the job writes, and `error` is that of the rank that has just failed.
    `others` are the GPUs that are not this job's: their places, with their addresses if known.
    """
    root, old = environ.get("NODELAUNCH_SYSROOT", ""), before or Checkup()
    foreign = {*old.others_gpus, *(address.rpartition(".")[0] for address in others.values())}
    answer, rows = _ask_nvidia_smi(environ, nvidia_gpus)
    if len(rows) == nvidia_gpus:
        foreign.update(list(rows)[place] for place in others)
    rows = {address: value for address, value in rows.items() if address not in foreign}
    symptoms = [*_find_missing(answer, len(rows), nvidia_gpus - len(others), foreign)]
    symptoms += [
        Symptom(_OUT_OF_ORDER[value], f"nvidia-smi says {value} of GPU {address}")
        for address, value in rows.items()
        if value in _OUT_OF_ORDER
    ]
    gpus = {address: int(value) if value.isdecimal() else 0 for address, value in rows.items()}
    known = dict(old.gpus) | gpus
    log = _read_kernel_log(root) if nvidia_gpus else ""
    xids = {
        (int(xid), address.lower(), text if int(xid) in _TELLING_XIDS else ""): text
        for line, address, xid, text in re.findall(_XID, log)
        # Older ones are another job's, as are those of a GPU that is not ours.
        if before and int(line) > old.kernel_line
        if address.lower() in known or not (known or others)
    }
    judged = [_judge_xid(xid, address, text) for (xid, address, _), text in xids.items()]
    symptoms += sorted(judged, key=lambda symptom: symptom.level == "note")[:_MOST_XIDS]
    if not any(xid == _CONTAINED_XID for xid, _, _ in xids):
        symptoms += _find_memory_errors(gpus, dict(old.gpus), error)
    up = [port for port, state in _read_ports(root).items() if state == "ACTIVE"]
    # Most nodes have ports with no cable, so only one that was up can be down.
    symptoms += [Symptom("fault", f"InfiniBand port {p} is down") for p in old.ports if p not in up]
    symptoms += _find_full_disks(environ.get("TMPDIR") or "/tmp", folders)
    last_line = max(map(int, re.findall(r"(?m)^\d+,(\d+),", log)), default=old.kernel_line)
    ports = tuple({*old.ports, *up})
    return Checkup(tuple(symptoms), tuple(known.items()), ports, last_line, tuple(foreign))


def _ask_nvidia_smi(
    environ: Mapping[str, str], expected: int
) -> tuple[ProgramOutput | None, dict[str, str]]:
    """Its answer, and by address each GPU's uncorrected errors, or what stands in their place."""
    if not (expected and which("nvidia-smi", environ)):
        return None, {}
    query = "--query-gpu=pci.bus_id,ecc.errors.uncorrected.volatile.total"
    for _ in range(2):  # one failed call, as on a node that is short of memory, condemns no GPU
        # With no limit, as the agent keeps the time.
        answer = ask(["nvidia-smi", query, "--format=csv,noheader"], environ, timeout=None)
        rows = {
            at.lower(): value for at, value in re.findall(rf"(?m)^{_ADDRESS}, (.*)", answer.out)
        }
        if len(rows) >= expected and _OUT_OF_ORDER.keys().isdisjoint(rows.values()):
            break
    return answer, rows


def _find_missing(
    answer: ProgramOutput | None, found: int, expected: int, foreign: Collection[str]
) -> Iterator[Symptom]:
    if not answer or found >= expected:
        return
    has_rows = re.search(rf"(?m)^{_ADDRESS}, ", answer.out)
    if not (has_rows or answer.problem):  # Some GPUs have no PCI address.
        return
    said = re.search(r"(?m)^(Unable|Failed|No devices|NVIDIA-SMI has).*", answer.out + answer.err)
    why = said[0][:200] if said else answer.problem
    text = f"nvidia-smi shows {found} of {counted(expected, 'GPU')}"
    if why:
        text += f" ({why})"
    # One GPU that has fallen off the bus can make it fail for all.
    is_anothers = (named := re.search(_ADDRESS, why)) and named[1].lower() in foreign
    yield Symptom("fatal" if (has_rows or said) and not is_anothers else "note", text)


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
    is_fatal_link = xid in _NVLINK_XIDS and re.search(r"(?i)(?<![\w-])fatal", said)
    needs_reset = xid == _ACTION_XID and re.search(r"to \w+ \((GPU Reset|Node Reboot)", said)
    if xid in _FATAL_XIDS or is_fatal_link or needs_reset:
        return Symptom("fatal", text)
    if xid in _PROGRAMS_XIDS:
        return Symptom("note", f"{text}, which is mostly the program's own fault")
    if xid == _FOLLOWING_XID:
        return Symptom("note", f"{text}, which only follows another error or a kill")
    if xid == _CONTAINED_XID:
        return Symptom("note", f"{text}, which a restart mends")
    return Symptom("note", text)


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


class Checkups:
    def __init__(self, job: NodeJob, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        self._timeout = min(job.spec.health_check_timeout, _LONGEST)
        self._last: Checkup | None = None
        self._lasting: dict[str, Symptom] = {}  # Faults that stay until mended, by their text.
        self._deadline = 0.0  # When the running checkup is given up.
        root = job.machine.environ.get("NODELAUNCH_SYSROOT", "")
        has_hardware = job.machine.gpus or os.path.isdir(f"{root}/sys/class/infiniband")
        self._is_of_use = bool(has_hardware or job.rendezvous.assigns_ranks)

    @property
    def is_stuck(self) -> bool:
        return 0 < self._deadline <= time.monotonic()

    def begin(self, error: str = "") -> None:
        """`error` is that of a rank that has failed here."""
        if self._deadline or not (self._is_of_use or "No space left" in error):
            return
        machine, spec, before = self._job.machine, self._job.spec, self._last
        ranks = self._job.provisional_plan.ranks

        def look() -> Checkup:
            folders = [os.getcwd(), *filter(None, (spec.log_dir, spec.snapshot_dir))]
            gpus = [gpu for gpu in machine.gpus if not gpu.amd]
            own = [find_gpu(id, machine) for rank in ranks for id in rank.devices]
            others = {n: g.address for n, g in enumerate(gpus) if not any(g is o for o in own)}
            return look_at_node(machine.environ, len(gpus), folders, before, error, others)

        self._deadline = time.monotonic() + self._timeout
        in_background(self._runtime.tree, look, self._on_look)

    def symptoms(self, unless: Callable[[], object], patience: float = _LONGEST) -> list[Symptom]:
        """Waits for the look that is under way, if any."""
        patience = min(patience, self._deadline - time.monotonic())
        self._runtime.loop.run_until(lambda: not self._deadline or unless(), patience)
        found = list(self._lasting.values())
        if self.is_stuck:
            stuck = f"a look at its GPUs and disks has not ended in {self._timeout:g} s"
            found.append(Symptom("fault", stuck))
        elif self._last and not self._deadline:
            found += [s for s in self._last.symptoms if s.level in ("note", "fault")]
        return found

    def _on_look(self, checkup: Checkup | None) -> None:
        for level, text in checkup.symptoms if checkup else ():
            # What the job began with has not stopped it, and may be a quirk, as of a container.
            if level in ("damage", "fatal"):
                self._lasting.setdefault(text, Symptom(level if self._last else "damage", text))
        self._last, self._deadline = checkup or self._last, 0.0


def check_health(
    spec: Spec, machine: Machine, runtime: Runtime, unless: Callable[[], object]
) -> str | None:
    """What is wrong with this node, if anything."""
    command, timeout = spec.health_check, spec.health_check_timeout
    if not command:
        return None
    codes: list[int] = []
    with open(nameless_file(), "rb") as output, open(os.devnull) as nothing:
        stdio = (nothing.fileno(), output.fileno(), output.fileno())
        pid = spawn(["/bin/sh", "-c", command], machine.environ, stdio)
        runtime.tree.adopt(pid, lambda code, _: codes.append(code))
        ended = runtime.loop.run_until(lambda: codes or unless(), timeout)
        runtime.tree.kill()
        if codes == [0] or unless():
            return None
        output.seek(max(output.seek(0, os.SEEK_END) - 1000, 0))
        said = last_words(output.read()).last_line
    how = describe_exit(codes[0]) if ended else f"did not end within {timeout:g} s"
    return f"the health check on {machine.host} {how}" + (f": {said}" if said else "")
