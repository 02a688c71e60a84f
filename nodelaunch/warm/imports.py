"""Which libraries a standby should import: those in its rank's import log or, on a spare, which
has no rank to learn from, those that the script's source names.

worker/importlog.py writes the log, and says what a step holds.
"""

from __future__ import annotations

import ast
import contextlib
import io
import marshal
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nodelaunch.spec.plan import RankPlan
from nodelaunch.worker.libraries import WITH_TORCH, is_installed, is_known
from nodelaunch.worker.settings import may_seed, read_settings, variables_set_in

_LARGEST_SOURCE = 1 << 20
_MOST_FILES = 200
_MEDDLING = {"putenv", "load_dotenv", "chdir", "setattr", "set_default_dtype"}
_OF_THE_COMPILER = ("torch._dynamo", "torch._inductor.compile_fx", "torch._inductor.codegen.cpp")

Step = dict[str, Any]


class ImportLog:
    def __init__(self, path: str) -> None:
        self.steps: list[Step] = []
        self.is_quiet = False  # the rank has imported nothing since the last look
        self._path, self._offset = path, 0

    def read(self) -> None:
        """Take in what is new."""
        data = b""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
        stream, whole = io.BytesIO(data), 0
        # The last record may be half written.
        with contextlib.suppress(EOFError, ValueError, TypeError):
            while whole < len(data):
                self._take(marshal.load(stream))
                whole = stream.tell()
        self._offset += whole
        self.is_quiet = bool(self._offset and not data)

    def _take(self, record: dict[str, Any]) -> None:
        if "steps" in record:
            self.steps = record["steps"]
        elif "step" in record:
            self.steps.append(record["step"])
        elif "part" in record and self.steps:
            self.steps[-1]["parts"].append(record["part"])
            self.steps[-1]["memory"] = max(record["memory"], 0)


def usable_steps(steps: Iterable[Step]) -> tuple[list[Step], str]:
    """The steps that a standby can take, and why it stops short of the next."""
    usable: dict[object, Step] = {}
    for step in steps:
        if step["obstacle"]:
            return list(usable.values()), f"{step['module']}: {step['obstacle']}"
        usable.setdefault((step["module"], *step.get("names", ())), step)
    return list(usable.values()), ""


class _Unforeseeable(Exception):
    """The script does something that its later imports may depend on."""


def named_steps(plan: RankPlan, modules: Sequence[str]) -> list[Step]:
    """For the modules of --preload, which no rank's log shows."""
    return [_Guess(plan).step(module) | {"is_named": True} for module in modules]


def guess_steps(plan: RankPlan, with_compiler: bool) -> list[Step]:
    """The libraries that the script and its modules import at their top level."""
    guess, steps = _Guess(plan), []
    with contextlib.suppress(_Unforeseeable):
        for step in guess.read_program():
            steps.append(step)
        if with_compiler:
            steps += guess.late_steps(_OF_THE_COMPILER)
    return steps


class _Guess:
    def __init__(self, plan: RankPlan) -> None:
        self._is_module = plan.command[2] == "-m"
        self._program = plan.command[2 + self._is_module]
        script_folder = os.path.dirname(os.path.realpath(self._program))
        self._home = os.getcwd() if self._is_module else script_folder
        self._variables: dict[str, str] = {}
        self._unsure: set[str] = set()
        self._set_by: dict[str, set[str]] = {}  # the variables that a function sets, by its name
        self._sources: dict[str, list[str]] = {}
        self._seen: set[str] = set()
        self._is_seeded = False
        self._may_have_patched = False  # The script has set an attribute, perhaps a library's.

    def step(self, module: str, names: Sequence[str] = ()) -> Step:
        return {
            "module": module,
            "names": [name for name in names if name != "*"],
            "parts": ["torch"] if module.partition(".")[0] in WITH_TORCH else [],
            "variables": dict(self._variables),
            "unsure": sorted(self._unsure),
            "is_seeded": self._is_seeded,
            "sources": dict(self._sources),
            "path": [[self._home], []],
            "cwd": os.getcwd(),
            "memory": 0,
            "obstacle": "",
        }

    def late_steps(self, modules: Sequence[str]) -> list[Step]:
        """For modules that are imported while the script runs, when any function may have run."""
        self._unsure.update(*self._set_by.values())
        self._is_seeded = True
        return list(map(self.step, modules))

    def read_program(self) -> Iterator[Step]:
        if self._is_module:
            yield from self._read_import(self._program, ["__main__"])
        else:
            yield from self._read_file(os.path.abspath(self._program), package="")

    def _read_import(self, module: str, names: Sequence[str]) -> Iterator[Step]:
        top = module.partition(".")[0]
        if top == "unsloth":  # unsloth must be imported before the libraries that it patches.
            raise _Unforeseeable
        folder = next((f for f in (self._home, *sys.path) if _holds(f, top)), None)
        if is_known(module) and folder != self._home:
            if self._may_have_patched:  # The library might take that up as it is imported.
                raise _Unforeseeable
            yield self.step(module, names)
        elif folder and (folder == self._home or top not in sys.stdlib_module_names):
            parts = module.split(".")
            prefixes = [parts[: n + 1] for n in range(len(parts))]
            for name in [*prefixes, *([*parts, name] for name in names)]:
                path = os.path.join(folder, *name)
                yield from self._read_file(f"{path}/__init__.py", ".".join(name))
                yield from self._read_file(f"{path}.py", ".".join(name[:-1]))

    def _read_file(self, path: str, package: str) -> Iterator[Step]:
        """An installed package may be the user's project too, so its first files are read."""
        if path in self._seen or not os.path.isfile(path):
            return
        self._seen.add(path)
        is_own = not is_installed(path)
        if is_own:
            self._sources[path] = read_settings(path)
        elif len(self._seen) - len(self._sources) > _MOST_FILES:
            return
        if len(self._sources) > _MOST_FILES or os.path.getsize(path) > _LARGEST_SOURCE:
            raise _Unforeseeable
        try:
            with open(path, "rb") as file:
                statements = ast.parse(source := file.read()).body
        except (OSError, SyntaxError, ValueError, RecursionError):
            raise _Unforeseeable from None
        lines = source.decode(errors="replace").split("\n")
        for statement in statements:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    yield from self._read_import(alias.name, ())
            elif isinstance(statement, ast.ImportFrom):
                base = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
                module = ".".join(filter(None, (base, statement.module)))
                yield from self._read_import(module, [alias.name for alias in statement.names])
            else:
                self._follow(statement, lines[statement.lineno - 1 : statement.end_lineno], is_own)

    def _follow(self, statement: ast.stmt, lines: Sequence[str], is_own: bool) -> None:
        variables = {name for line in lines for name in variables_set_in(line)}
        match statement:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                self._set_by[name] = variables
            case ast.Assign(
                [ast.Subscript(ast.Attribute(attr="environ"), ast.Constant(str(name)))],
                ast.Constant(str(value)),
            ):
                self._variables[name] = value
            case _:
                self._unsure |= variables
                self._is_seeded |= is_own and may_seed(lines)
                for node in ast.walk(statement):
                    self._unsure |= self._set_by.get(_called(node), set())
                    if is_own and _meddles(node):
                        raise _Unforeseeable
                    self._may_have_patched |= is_own and _sets_attribute(node)


def _holds(folder: str, module: str) -> bool:
    return any(os.path.isfile(f"{folder}/{module}{end}") for end in (".py", "/__init__.py"))


def _called(node: ast.AST) -> str:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name
    return ""


def _sets_attribute(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)


def _meddles(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ast.Name("sys"), "path" | "modules"):
            return True
        case ast.Subscript(ast.Attribute(attr="environ"), key, ast.Store() | ast.Del()):
            return not isinstance(key, ast.Constant)
        case ast.Attribute(ast.Attribute(attr="environ"), "update"):
            return True
    return _called(node) in _MEDDLING
