"""Imports point down only, and plans and decisions involve no I/O."""

import ast
import graphlib
import sys

import pytest

from harness import ROOT

PACKAGE = ROOT / "nodelaunch"
LAYERS = [
    {"errors", "wording", "worker"},
    *({name} for name in ("spec", "control", "system", "transport")),
    {"warm", "snapshot", "diagnose", "record"},
    {"agent"},
    {"remote", "slurm"},
    {"jobs"},
    {"cli", "inference"},
    {"__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(path, body=None):
    for node in ast.walk(body or ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            inner = (f"{module}.{alias.name}" for alias in node.names)
            yield from {name if name in MODULES else module for name in inner}


def test_imports_point_down():
    for path in set(MODULES.values()) - {PACKAGE / "__init__.py"}:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imports(path):
            if module.startswith("nodelaunch."):
                other = module.split(".")[1]
                assert other == layer or HEIGHT[other] < HEIGHT[layer], f"{path} imports {module}"


def test_no_import_circle():
    graph = {}
    for name, path in MODULES.items():
        top = [s for s in ast.parse(path.read_text()).body if isinstance(s, ast.ImportFrom)]
        graph[name] = {module for statement in top for module in imports(path, statement)}
    assert "nodelaunch.cli.commands" in graph["nodelaunch.cli.agent"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("package", ["spec", "control"])
def test_pure_packages_import_nothing_that_can_do_io_even_through_others(package):
    pure = {"__future__", "base64", "binascii", "collections", "collections.abc", "fnmatch"}
    pure |= {"difflib", "enum", "functools", "graphlib", "itertools", "json", "math", "re", "shlex"}
    pure |= {"tomli", "tomllib", "types", "typing", "warnings"}
    may_use = {"time": {"strftime", "localtime"}, "sys": {"version_info"}}
    reached = [name for name in MODULES if name.startswith(f"nodelaunch.{package}.")]
    for name in reached:
        tree, found = ast.parse(MODULES[name].read_text()), set(imports(MODULES[name]))
        reached += (found & MODULES.keys()).difference(reached)
        assert found - MODULES.keys() <= {*pure, *may_use, "signal"}, name
        for node in ast.walk(tree):
            assert getattr(node, "id", "") not in ("open", "print", "input", "__import__"), name
            if (
                isinstance(node, ast.Attribute)
                and (owner := getattr(node.value, "id", "")) in found
            ):
                assert node.attr in may_use.get(owner, {node.attr}), f"{name}: {node.attr}"
                assert owner != "signal" or node.attr[0] == "S", f"{name}: {node.attr}"
    assert "nodelaunch.wording" in reached


def test_worker_imports_nothing_else_of_the_package():
    for path in (PACKAGE / "worker").rglob("*.py"):
        assert not [name for name in imports(path) if name.startswith(("nodelaunch", ".."))], path


def test_agent_does_not_know_who_started_it():
    source = (PACKAGE / "agent/agent.py").read_text().lower()
    assert "lifecycle" in source
    assert not [
        word for word in ("driver", "store", "slurm", "submit", "starter") if word in source
    ]


@pytest.mark.parametrize("flags", [[], ["--dry_run"]])
def test_plain_launch_loads_no_torch_and_no_feature_that_it_does_not_use(box, flags):
    python = [sys.executable, "-X", "importtime", "-m", "nodelaunch"]
    job = box.spawn([*python, *flags, "--no_python", "true"])
    assert job.wait() == 0 and " nodelaunch.agent.attempt\n" in job.err
    features = ["remote", "slurm", "jobs", "cli.launch", "warm.standby", "warm.preload"]
    features += ["snapshot.client", "snapshot.holder", "diagnose.queries", "transport.store"]
    assert all(any(m.startswith(f"nodelaunch.{name}") for m in MODULES) for name in features)
    unused = ["torch", "numpy", "psutil", "asyncio", "tomllib"]
    unused += [f"nodelaunch.{name}" for name in features]
    assert not [name for name in unused if f" {name}" in job.err]
