"""Which GPUs this node's ranks see. Ids are opaque strings."""

from __future__ import annotations

from collections.abc import Sequence

from nodelaunch.errors import LaunchError
from nodelaunch.plan.machine import Gpu, Machine

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"  # the other two index into it, so it is never changed


def _split(text: str) -> tuple[str, ...]:
    ids = []
    for id in (part.strip() for part in text.split(",")):
        if not id or id.startswith("-") or id == "NoDevFiles":
            break  # the runtime, too, stops at the first invalid id
        ids.append(id)
    return tuple(ids)


def _is_amd(machine: Machine) -> bool:
    if machine.gpus:
        return machine.gpus[0].amd  # Slurm sets AMD's variables on NVIDIA machines too
    return HIP in machine.environ or (ROCR in machine.environ and CUDA not in machine.environ)


def _rocr(machine: Machine) -> tuple[str, ...] | None:
    return _split(machine.environ[ROCR]) if ROCR in machine.environ and _is_amd(machine) else None


def _indices(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _inherited(machine: Machine) -> tuple[str, ...] | None:
    """The outer bound that the launcher was given, if any."""
    name = HIP if HIP in machine.environ and _is_amd(machine) else CUDA
    if name in machine.environ:
        return _split(machine.environ[name])
    # Docker's runtime names a container's MIG instances here. /proc shows only their GPUs.
    if (given := machine.environ.get("NVIDIA_VISIBLE_DEVICES", "")).startswith("MIG-"):
        return _split(given)
    rocr = _rocr(machine)
    return None if rocr is None else _indices(len(rocr))


def visible_devices(machine: Machine) -> tuple[str, ...]:
    inherited = _inherited(machine)
    return _indices(len(machine.gpus)) if inherited is None else inherited


def resolve_devices(asked: Sequence[str], machine: Machine) -> tuple[str, ...]:
    """The devices that `asked` means: ids in the inherited list, or else indices into it."""
    inherited = _inherited(machine)
    if inherited is None or set(asked) <= set(inherited):
        return tuple(asked)
    if not inherited:
        return ()
    rocr = _rocr(machine) or ()
    by_rocr_id = {id: str(index) for index, id in enumerate(rocr) if str(index) in inherited}
    for meaning in (by_rocr_id, dict(zip(_indices(len(inherited)), inherited, strict=True))):
        if meaning.keys() >= set(asked):
            return tuple(meaning[id] for id in asked)
    raise LaunchError(
        f"the job asks for devices {','.join(asked)}, but this node may use only "
        f"{','.join(inherited)}; name some of those or their positions "
        f"(0 to {len(inherited) - 1}), or unset {ROCR if rocr else CUDA}"
    )


def device_variables(ids: Sequence[str], machine: Machine) -> dict[str, str]:
    return dict.fromkeys((CUDA, HIP) if _is_amd(machine) else (CUDA,), ",".join(ids))


def find_gpu(id: str, machine: Machine) -> Gpu | None:
    """The hardware behind a visible id, where that can be told."""
    rocr = _rocr(machine)
    if rocr is not None:
        id = dict(zip(_indices(len(rocr)), rocr, strict=True)).get(id, "?")
    by_index = dict(zip(_indices(len(machine.gpus)), machine.gpus, strict=True))
    return by_index.get(id) or next((gpu for gpu in machine.gpus if gpu.uuid.startswith(id)), None)
