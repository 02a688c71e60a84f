"""Imports point down only, and plans and decisions involve no I/O."""

import ast
import graphlib
import sys

import pytest

from harness import ROOT

LAYERS = [
    {"errors", "wording", "beats", "worker"},
    *({name} for name in ("config", "plan", "host", "protocol", "report", "control", "system")),
    *({name} for name in ("snapshot", "output", "runtime", "monitors", "transport")),
    {"operating"},
    {"agent"},
    {"remote", "slurm"},
    {"jobs", "embedded"},
    {"cli", "inference"},
    {"__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def test_imports_point_down():
    package = ROOT / "nodelaunch"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for module in imports(path):
            if module.startswith("nodelaunch."):
                other = module.split(".")[1]
                assert other == layer or HEIGHT[other] < HEIGHT[layer], f"{path} imports {module}"


def test_no_import_circle():
    graph = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): set(imports(path))
        for path in (ROOT / "nodelaunch").rglob("*.py")
    }
    assert "nodelaunch.cli.commands" in graph["nodelaunch.cli.agent"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("package", ["config", "plan", "protocol", "control"])
def test_pure_packages_import_nothing_that_can_do_io(package):
    pure = {"__future__", "base64", "binascii", "collections", "collections.abc", "fnmatch"}
    pure |= {"functools", "warnings"}
    pure |= {"graphlib", "itertools", "json", "math", "re", "shlex", "tomli", "tomllib", "typing"}
    pure |= {"signal", "sys", "types"}  # for the names of signals, and Python's version
    pure |= {"time"} if package == "protocol" else set()  # for Cause.now
    paths = list((ROOT / "nodelaunch" / package).glob("*.py"))
    assert paths
    for path in paths:
        assert "Cause.now(" not in path.read_text(), path
        assert {name for name in imports(path) if not name.startswith("nodelaunch")} <= pure, path
        names = {n.id for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Name)}
        assert not names & {"open", "print", "input", "__import__"}, path


def test_worker_imports_nothing_else_of_the_package():
    for path in (ROOT / "nodelaunch/worker").rglob("*.py"):
        assert not [name for name in imports(path) if name.startswith(("nodelaunch", ".."))], path


def test_plain_launch_imports_no_feature_that_it_does_not_use(box):
    command = [sys.executable, "-X", "importtime", "-m", "nodelaunch", "--no_python", "true"]
    job = box.spawn(command)
    assert job.wait() == 0 and " nodelaunch.agent.attempt\n" in job.err
    unused = ["embedded", "snapshot", "remote", "slurm", "jobs", "agent.standby", "agent.preload"]
    unused += ["agent.wrapped", "plan.binding", "config.toml", "host.kubernetes", "transport.store"]
    assert not [name for name in unused if f" nodelaunch.{name}" in job.err]
