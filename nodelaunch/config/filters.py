"""Which of the named hosts, and which of their devices, a job uses."""

from __future__ import annotations

from collections.abc import Sequence

from nodelaunch.config.hostfile import Host, parse_host_list
from nodelaunch.config.runspec import RunSpec
from nodelaunch.errors import LaunchError
from nodelaunch.wording import counted, quoted


def select_hosts(spec: RunSpec, hosts: Sequence[Host]) -> list[Host]:
    chosen = list(hosts)
    if spec.include:
        wanted = parse_filter(spec.include, "--include", hosts)
        chosen = [host._replace(only=wanted[host.name]) for host in chosen if host.name in wanted]
    if spec.exclude:
        unwanted = parse_filter(spec.exclude, "--exclude", hosts)
        chosen = [
            h._replace(without=unwanted.get(h.name, ()))
            for h in chosen
            if unwanted.get(h.name) != ()
        ]
        chosen = [host for host in chosen if not host.slots or devices_of(spec, host, ())]
    if not chosen:
        raise LaunchError("the filters leave no host; loosen --include or --exclude")
    least, most = spec.nnodes or (1, len(chosen))
    if (spec.num_nodes or -1) > 0:
        least = most = spec.num_nodes or 0
    elif spec.recovers:
        most = len(chosen)  # those beyond --nnodes are spares
    if least > len(chosen):
        raise LaunchError(f"the job needs {least} hosts, but has only {len(chosen)}; name more")
    return chosen[:most]


def parse_filter(text: str, flag: str, hosts: Sequence[Host]) -> dict[str, tuple[str, ...]]:
    """DeepSpeed's a@b:0,2 or colossalai's a,b. No devices means the whole host."""
    known = {host.name for host in hosts}
    users = {host.user for host in hosts} - known
    found: dict[str, tuple[str, ...]] = {}
    for part in [p for p in text.split("@") if p not in users] if text not in known else [text]:
        names, colon, listed = (part, "", "") if part in known else part.partition(":")
        devices = [device.strip() for device in listed.split(",")] if colon else []
        if "" in devices or not names.strip() or not listed.isprintable():
            raise LaunchError(f"{flag}: expected a,b or a@b:0,2, got {quoted(text)}")
        for host in parse_host_list(names, flag):
            if host.name not in known:
                some = ", ".join(host.name for host in hosts[:8])
                raise LaunchError(f"{flag}: {host.name} is not one of the hosts ({some})")
            found[host.name] = (*found.get(host.name, ()), *devices)
    return {name: _in_order(devices) for name, devices in found.items()}


def _in_order(devices: Sequence[str]) -> tuple[str, ...]:
    """Each once, and numbers from the lowest, as DeepSpeed reads them."""
    unique = list(dict.fromkeys(devices))
    are_numbers = all(device.isdecimal() for device in unique)
    return tuple(sorted(unique, key=lambda id: id.zfill(20)) if are_numbers else unique)


def devices_of(spec: RunSpec, host: Host, visible: Sequence[str]) -> list[str]:
    """The device ids for this host's ranks. A count picks from those that are visible there."""
    count = spec.num_gpus if spec.num_gpus and spec.num_gpus > 0 else None
    slots = host.slots or len(visible) or max(count or 0, host.mentions)
    if count and count > slots:
        have = counted(slots, "slot" if host.slots else "visible GPU")
        raise LaunchError(f"--num_gpus is {count}, but {host.name} has {have}; lower it")
    positions = [str(position) for position in range(slots)]
    ids = list(visible[:slots]) if len(visible) >= slots else positions

    def meant(named: Sequence[str]) -> list[str]:
        if set(named) <= set(visible) or not (host.slots or visible):
            return list(named)
        if not set(named) <= set(positions):
            raise LaunchError(
                f"a filter names device {','.join(named)} of {host.name}, which has "
                f"{','.join(ids)}; name some of those"
            )
        return [ids[int(position)] for position in named]

    unwanted = meant(host.without)
    return [id for id in meant(host.only) or ids if id not in unwanted][:count]
