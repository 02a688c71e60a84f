"""What a script will import, going by its source. For a spare, which has no rank to learn from."""

from __future__ import annotations

import ast
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

from nodelaunch.agent.importlog import Step
from nodelaunch.plan.ranks import RankPlan

_LARGEST_SOURCE = 1 << 20
_MOST_FILES = 200
_MEDDLING = {"environ", "putenv", "load_dotenv", "chdir", "setattr", "modules"}


class _Unforeseeable(Exception):
    """The script does something that its later imports may depend on."""


def named_steps(plan: RankPlan, modules: Sequence[str]) -> list[Step]:
    """For the modules of --preload, which no rank's log shows."""
    return [_Guess(plan).step(module) for module in modules]


def guess_steps(plan: RankPlan) -> list[Step]:
    """The libraries that the script and its own modules import at their top level."""
    guess, steps = _Guess(plan), []
    with contextlib.suppress(_Unforeseeable):
        for step in guess.read_program():
            steps.append(step)
    return steps


class _Guess:
    def __init__(self, plan: RankPlan) -> None:
        self._is_module = plan.command[2] == "-m"
        self._argv = list(plan.command[2 + self._is_module :])
        script_folder = os.path.dirname(os.path.realpath(self._argv[0]))
        self._home = os.getcwd() if self._is_module else script_folder
        self._variables: dict[str, str] = {}
        self._seen: set[str] = set()

    def step(self, module: str, names: Sequence[str] = (), by: str = "") -> Step:
        context = {"path": [[self._home], []], "argv": self._argv, "cwd": os.getcwd()}
        unknown: Mapping[str, object] = {"touched": [], "reads": [], "memory": 0, "obstacle": ""}
        own = {"module": module, "names": list(names), "by": by, "variables": {**self._variables}}
        return {**own, **context, **unknown}

    def read_program(self) -> Iterator[Step]:
        if self._is_module:
            yield from self._read_own(self._argv[0], ["__main__"])
        else:
            yield from self._read_file(os.path.abspath(self._argv[0]), package="")

    def _read_import(self, module: str, names: Sequence[str], by: str) -> Iterator[Step]:
        top = f"{self._home}/{module.partition('.')[0]}"
        if os.path.isfile(f"{top}.py") or os.path.isfile(f"{top}/__init__.py"):
            yield from self._read_own(module, names)
        elif module:
            yield self.step(module, [name for name in names if name != "*"], by)

    def _read_own(self, module: str, names: Sequence[str]) -> Iterator[Step]:
        parts = module.split(".")
        prefixes = [parts[: n + 1] for n in range(len(parts))]
        for name in [*prefixes, *([*parts, name] for name in names)]:
            path = os.path.join(self._home, *name)
            yield from self._read_file(f"{path}/__init__.py", ".".join(name))
            yield from self._read_file(f"{path}.py", ".".join(name[:-1]))

    def _read_file(self, path: str, package: str) -> Iterator[Step]:
        if path in self._seen or not os.path.isfile(path):
            return
        self._seen.add(path)
        if len(self._seen) > _MOST_FILES or os.path.getsize(path) > _LARGEST_SOURCE:
            raise _Unforeseeable
        try:
            with open(path, "rb") as file:
                statements = ast.parse(file.read()).body
        except (OSError, SyntaxError, ValueError, RecursionError):
            raise _Unforeseeable from None
        for statement in statements:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    yield from self._read_import(alias.name, (), path)
            elif isinstance(statement, ast.ImportFrom):
                base = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
                module = ".".join(filter(None, (base, statement.module)))
                yield from self._read_import(module, [a.name for a in statement.names], path)
            elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._follow(statement)

    def _follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(
                [ast.Subscript(ast.Attribute(attr="environ"), ast.Constant(str(name)))],
                ast.Constant(str(value)),
            ):
                self._variables[name] = value
            case _ if any(map(_meddles, ast.walk(statement))):
                raise _Unforeseeable


def _meddles(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Attribute(ast.Name("sys"), "path"):
            return True
        case ast.Subscript(ast.Attribute(attr=name), ctx=ast.Store() | ast.Del()):
            return name in _MEDDLING
        case ast.Attribute(ast.Attribute(attr="environ"), method):
            return method != "get"
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name in _MEDDLING
    return False
