"""Hostfiles, --host, and the filters over them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nodelaunch.errors import LaunchError, quoted
from nodelaunch.plan.nodelist import expand_nodes
from nodelaunch.plan.ranges import counted
from nodelaunch.plan.runspec import RunSpec
from nodelaunch.plan.worldinfo import MAX_LOCAL_RANKS, MAX_NODES

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,254}"
_IPV6 = r"[0-9A-Fa-f]{0,4}:[0-9A-Fa-f]{0,4}:[0-9A-Fa-f:.]{1,40}"


class Host(NamedTuple):
    name: str
    user: str | None = None
    slots: int | None = None  # None: ask it for its GPUs
    mentions: int = 1  # as in $PBS_NODEFILE; the count for a host that has no GPU
    only: tuple[str, ...] = ()  # devices, from the filters
    without: tuple[str, ...] = ()

    @property
    def target(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def parse_hostfile(text: str, source: str) -> list[Host]:
    lines = (line.partition("#")[0].strip() for line in text.split("\n"))
    entries = [(f"{source}:{number}", line) for number, line in enumerate(lines, 1) if line]
    if not entries:
        raise LaunchError(f'{source}: it names no host; expected lines of "NAME slots=N"')
    return _collect(entries, '"NAME slots=N"')


def parse_host_list(text: str, source: str = "--host") -> list[Host]:
    entries = _split_outside_brackets(text)
    if not entries:
        raise LaunchError(f"{source}: it names no host; expected NAME,NAME")
    return _collect(((source, entry) for entry in entries), "NAME, NAME:SLOTS or NAME[1-4]")


def _split_outside_brackets(text: str) -> list[str]:
    entries, depth = [""], 0
    for piece in re.split(r"([][,])", text):
        depth += (piece == "[") - (piece == "]")
        if piece == "," and not depth:
            entries.append("")
        else:
            entries[-1] += piece
    return [entry.strip() for entry in entries if entry.strip()]


def _collect(entries: Iterable[tuple[str, str]], form: str) -> list[Host]:
    hosts: dict[str, Host] = {}
    named = 0
    for where, text in entries:
        try:
            found = _parse_entry(text)
        except ValueError as error:
            raise LaunchError(
                f"{where}: {str(error) or f'expected {form}'}, got {quoted(text)}"
            ) from None
        for host in found:
            known = hosts.get(host.name)
            if known and (known.slots or host.slots or known.user != host.user):
                raise LaunchError(f"{where}: {host.name} is named twice; give it one line")
            hosts[host.name] = known._replace(mentions=known.mentions + 1) if known else host
        named += len(found)
        if len(hosts) > MAX_NODES or named > 32 * MAX_NODES:
            raise LaunchError(f"{where}: too many hosts; the limit is {MAX_NODES:,}")
    return list(hosts.values())


def _parse_entry(text: str) -> list[Host]:
    target, *settings = " ".join(text.split()).replace(" =", "=").replace("= ", "=").split(" ")
    user, _, name = target.rpartition("@")
    if target.startswith("-") or name.startswith("-"):
        raise ValueError("a host's name cannot start with -, as ssh would take it for an option")
    count = None
    if address := re.fullmatch(rf"({_IPV6})|\[({_IPV6})\](?::(.*))?", name):
        names, count = [address[1] or address[2]], address[3]
    else:
        name, colon, after = name.partition(":")
        names, count = expand_nodes(name), after if colon else None
        if not names or not all(re.fullmatch(_NAME, each) for each in names):
            raise ValueError
    for setting in settings:
        key, equals, value = setting.lower().partition("=")
        if key == "slots" and count is None:
            count = value
        elif not (equals and key in ("max-slots", "max_slots")):
            raise ValueError
    if "@" in target and not re.fullmatch(_NAME, user):
        raise ValueError
    if count is not None and not re.fullmatch("[0-9]{1,9}", count):
        raise ValueError
    if count is not None and not 0 < int(count) <= MAX_LOCAL_RANKS:
        raise ValueError(f"expected 1 to {MAX_LOCAL_RANKS:,} slots")
    return [Host(name, user or None, None if count is None else int(count)) for name in names]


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
    for part in set(text.split("@")) - users if text not in known else [text]:
        names, colon, listed = (part, "", "") if part in known else part.partition(":")
        devices = (
            tuple(dict.fromkeys(device.strip() for device in listed.split(","))) if colon else ()
        )
        if "" in devices or not names.strip() or not listed.isprintable():
            raise LaunchError(f"{flag}: expected a,b or a@b:0,2, got {quoted(text)}")
        for host in parse_host_list(names, flag):
            if host.name not in known:
                some = ", ".join(host.name for host in hosts[:8])
                raise LaunchError(f"{flag}: {host.name} is not one of the hosts ({some})")
            found[host.name] = (*found.get(host.name, ()), *devices)
    return found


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
