"""Imports point down only, and plans do no I/O."""

import ast

from harness import ROOT

LAYERS = [
    {"errors", "wording", "beats", "worker"},
    {"plan"},
    {"host"},
    {"report"},
    {"node"},
    {"elastic"},
    {"remote", "slurm"},
    {"jobs"},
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


def test_plans_do_no_io():
    for path in (ROOT / "nodelaunch/plan").glob("*.py"):
        assert not set(imports(path)) & {"os", "socket", "subprocess", "pathlib", "time"}
        assert "open(" not in path.read_text()


def test_worker_imports_nothing_else_of_the_package():
    for path in (ROOT / "nodelaunch/worker").rglob("*.py"):
        assert not [name for name in imports(path) if name.startswith(("nodelaunch", ".."))], path
