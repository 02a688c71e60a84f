"""Which GPUs this node's ranks see. Ids are opaque strings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nodelaunch.errors import LaunchError
from nodelaunch.plan.machine import Machine

CUDA = "CUDA_VISIBLE_DEVICES"


def _split(text: str) -> tuple[str, ...]:
    ids = []
    for id in (part.strip() for part in text.split(",")):
        if not id or id.startswith("-") or id == "NoDevFiles":
            break  # the runtime, too, stops at the first invalid id
        ids.append(id)
    return tuple(ids)


def inherited_devices(environ: Mapping[str, str]) -> tuple[str, ...] | None:
    """The outer bound that the launcher was given, if any."""
    return _split(environ[CUDA]) if CUDA in environ else None


def visible_devices(machine: Machine) -> tuple[str, ...]:
    inherited = inherited_devices(machine.environ)
    return tuple(map(str, range(len(machine.gpus)))) if inherited is None else inherited


def resolve_devices(asked: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
    """The devices that `asked` means: ids in the inherited list, or else indices into it."""
    inherited = inherited_devices(environ)
    if inherited is None or set(asked) <= set(inherited):
        return tuple(asked)
    if not inherited:
        return ()
    by_index = {str(index): id for index, id in enumerate(inherited)}
    if all(id in by_index for id in asked):
        return tuple(by_index[id] for id in asked)
    raise LaunchError(
        f"the job asks for devices {','.join(asked)}, but this node may use only "
        f"{','.join(inherited)}; name some of those or their positions "
        f"(0 to {len(inherited) - 1}), or unset {CUDA}"
    )


def device_variables(ids: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    return {CUDA: ",".join(ids)}
