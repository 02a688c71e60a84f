"""Job files: TOML with the flags of a submitted job and its roles, and where each role runs."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.spec import values
from nodelaunch.spec.commandflags import SubmitSpec
from nodelaunch.spec.defaults import parse_toml
from nodelaunch.spec.values import MAX_NODES
from nodelaunch.wording import closest, quoted

VERSION = 1
# Each key of a role, with its type and what to write.
_KEYS: dict[str, tuple[type | tuple[type, ...], str]] = {
    "command": ((list, str), 'words, such as ["python", "serve.py", "${port}"]'),
    "replicas": (int, "a number from 1 up"),
    "nodes": (int, "a number from 1 up"),
    "gpus": (int, "the GPUs of one replica, from 0 up"),
    "cpus": (int, "the CPUs of one replica, from 1 up"),
    "memory": (str, 'the memory of one replica, such as "16G"'),
    "env": (dict, 'a table, such as { NAME = "value" }'),
    "container": (str, "an image"),
    "after": ((list, str), 'roles, such as ["server"]'),
    "seed": (int, "a number from 0 up"),
}


class Role(NamedTuple):
    name: str
    command: tuple[str, ...]
    replicas: int = 1
    nodes: int = 1
    gpus: int = 0
    cpus: int = 1
    memory: int = 0  # MiB
    env: tuple[tuple[str, str], ...] = ()
    container: str | None = None
    after: tuple[str, ...] = ()
    seed: int = 0
    first_node: int = 0  # these two are settled by `place`
    first_gpu: int = 0

    @property
    def per_node(self) -> int:
        return self.replicas // self.nodes


def place(roles: Sequence[Role], nodes: int | None, gpus_per_node: int | None) -> list[Role]:
    """Each role takes the first nodes on which its GPUs fit, after those of the roles before."""
    used: list[int] = []
    placed = []
    for role in roles:
        wanted = role.per_node * role.gpus
        for first in range(len(used) + 1):
            offset = max(used[first : first + role.nodes], default=0)
            if not wanted or gpus_per_node is None or offset + wanted <= gpus_per_node:
                break
        else:
            raise LaunchError(
                f"roles.{role.name} needs {wanted} GPUs a node, but gpus_per_node is "
                f"{gpus_per_node}; give the role more nodes"
            )
        used += [0] * (first + role.nodes - len(used))
        if wanted:
            used[first : first + role.nodes] = [offset + wanted] * role.nodes
        placed.append(role._replace(first_node=first, first_gpu=offset if wanted else 0))
    if nodes and len(used) > nodes:
        raise LaunchError(f"the roles need {len(used)} nodes, but nodes is {nodes}; raise it")
    return placed


def parse_job_file(text: str, source: str) -> tuple[dict[str, list[str]], list[Role]]:
    """The flags that the file gives, and its roles."""
    document = parse_toml(text, source)
    flags, declared = {}, SubmitSpec.declared()
    own = [name for name in vars(SubmitSpec) if name in declared] + ["grace", "hang_timeout"]
    if str(document.get("version", VERSION)) != str(VERSION):
        raise LaunchError(f"{source}: version: this nodelaunch reads version {VERSION}; upgrade it")
    for key, value in document.items():
        if key not in ("version", "roles"):
            name = _known(key.replace("-", "_"), [*own, "roles", "version"], source)
            flags[name] = _texts(value)
            for given in flags[name]:
                declared[name].read(given, source=f"{source}: {key}")
    tables = document.get("roles")
    if not tables or not isinstance(tables, dict):
        raise LaunchError(f"{source}: it has no role; add [roles.NAME] with a command")
    roles = [_read_role(name, table, f"{source}: roles.{name}") for name, table in tables.items()]
    _check_order(roles, source)
    return flags, roles


def _known(key: str, keys: Sequence[str], where: str) -> str:
    if key in keys:
        return key
    close = closest(key, keys)
    fix = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(keys)}"
    raise LaunchError(f"{where}: unknown key {quoted(key)}; {fix}")


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return [f"{name}={_texts(item)[0]}" for name, item in value.items() if item != []]
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)] or [""]
    return [str(value).lower() if isinstance(value, bool) else str(value)]


def _read_role(name: str, table: object, where: str) -> Role:
    if not isinstance(table, dict) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise LaunchError(f"{where}: expected [roles.NAME], with letters, digits and _ in NAME")
    fields: dict[str, Any] = {}
    for key, value in {"command": None, **table}.items():
        kinds, form = _KEYS[_known(key, list(_KEYS), where)]
        try:
            if kinds is int and isinstance(value, str):
                value = values.integer(0, 2**63)(value)
            if not isinstance(value, kinds) or isinstance(value, bool):
                raise ValueError
            fields[key] = _convert(key, value)
        except ValueError:
            got = "nothing" if value is None else quoted(value)
            raise LaunchError(f"{where}.{key}: expected {form}, got {got}") from None
    role = Role(name, **fields)
    if role.replicas % role.nodes:
        raise LaunchError(f"{where}.replicas: expected a multiple of nodes, which is {role.nodes}")
    return role


def _convert(key: str, value: Any) -> object:
    if isinstance(value, int):
        least = 0 if key in ("gpus", "seed") else 1
        if not least <= value <= (2**63 if key == "seed" else MAX_NODES):
            raise ValueError
        return value
    if key == "memory":
        return max(values.size(value) >> 20, 1)
    if key == "env":
        return tuple(values.variable(text) for text in _texts(value))
    if key == "container":
        return value
    words = values.shell_words(value) if isinstance(value, str) else _texts(value)
    if (key == "command" and not (words and words[0])) or "\0" in "".join(words):
        raise ValueError
    return tuple(words if key == "command" else filter(None, words))


def _check_order(roles: Sequence[Role], source: str) -> None:
    names = [role.name for role in roles]
    for role in roles:
        for other in role.after:
            if other not in names:
                problem = f"{source}: roles.{role.name}.after: there is no role {quoted(other)}"
                raise LaunchError(f"{problem}; expected one of {', '.join(names)}")
    try:
        graphlib.TopologicalSorter({role.name: role.after for role in roles}).prepare()
    except graphlib.CycleError as error:
        stuck = [name for name in names if name in error.args[1]]
        raise LaunchError(
            f"{source}: roles.{stuck[0]}.after: {', '.join(stuck)} would wait for ever"
        ) from None
