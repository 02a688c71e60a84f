"""A line for each host, with like lines folded into one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from nodelaunch.config.ranges import name_ranks
from nodelaunch.protocol.evidence import Symptom

_UNFOLDED = 8  # so few hosts each get their own line


def name_hosts(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 5 else ""
    return ", ".join(names[: 4 if more else 5]) + more


def folded(texts: Mapping[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for host, text in texts.items():
        groups.setdefault(re.sub(rf"\b{re.escape(host)}\b", "<host>", text), []).append(host)
    lines = (f"  {name_hosts(h)}: {text if h[1:] else texts[h[0]]}" for text, h in groups.items())
    return "\n".join(lines)


def describe_fault(symptoms: Sequence[Symptom]) -> str:
    """Empty if none is the node's own."""
    return "; ".join(symptom.text for symptom in symptoms if symptom.level != "note")


def describe_symptoms(by_host: Mapping[str, Sequence[Symptom]]) -> list[str]:
    """The hardware's come last."""
    hosts: dict[Symptom, list[str]] = {}
    for host, symptoms in by_host.items():
        for symptom in symptoms:
            hosts.setdefault(symptom, []).append(host)
    return [
        f"{'On' if symptom.level == 'note' else 'A fault of'} {name_hosts(hosts[symptom])}: "
        f"{symptom.text}."
        for symptom in sorted(hosts, key=lambda symptom: symptom.level != "note")[-_UNFOLDED:]
    ]


def describe_hosts(fates: Mapping[str, Mapping[str, Sequence[int]]]) -> str:
    """`fates` has, for each host, the ranks that met each fate."""
    groups: dict[object, list[str]] = {}
    for host, own in fates.items():
        groups.setdefault(tuple(own) if len(fates) > _UNFOLDED else host, []).append(host)
    lines = []
    for hosts in groups.values():
        merged = {fate: [r for h in hosts for r in fates[h][fate]] for fate in fates[hosts[0]]}
        parts = (f"{name_ranks(ranks)} {fate}" if ranks else fate for fate, ranks in merged.items())
        lines.append(f"  {name_hosts(hosts)}: {'; '.join(parts)}")
    return "\n".join(lines)
