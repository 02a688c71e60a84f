"""The lines of the user's source that set something up for the imports after them."""

from __future__ import annotations

from .process import read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_MARKS = ("environ", "putenv", "dotenv", "sys.path", "sys.modules", "chdir")
_CHANGES = ("]=", ".setdefault(", ".update(", ".pop(", "delos.")
_BRANCHES = ("if ", "if(", "elif ", "else:", "except", "for ", "while ", "case ")
_PADDING = dict.fromkeys(map(ord, " \t\"'"))
_SEPARATORS = {code: " " for code in range(128) if not (chr(code).isalnum() or chr(code) == "_")}


def read_settings(file: str) -> list[str]:
    """An edit that leaves these lines alone does not matter to a library's import."""
    return [line for line in read(file).splitlines() if any(mark in line for mark in _MARKS)]


def may_seed(lines: Iterable[str]) -> bool:
    statements = (each.strip() for line in lines for each in line.partition("#")[0].split(";"))
    calls = (each for each in statements if not each.startswith(("import ", "from ", "def ")))
    return any("seed" in call and "(" in call for call in calls)


def sets_literally(line: str, name: str, value: str) -> bool:
    code = line.partition("#")[0].translate(_PADDING)
    forms = (f"environ[{name}]={value}", f"environ.setdefault({name},{value})")
    return code.removeprefix("os.") in [form.translate(_PADDING) for form in forms]


def is_under_a_condition(lines: list[str]) -> bool:
    """Whether the last of them may run in one attempt, and not in the next."""
    depth = _indent(lines[-1]) + 1 if lines else 0
    for line in reversed(lines):
        if (code := line.strip()) and not code.startswith("#") and _indent(line) < depth:
            depth = _indent(line)
            if code.startswith(_BRANCHES) and not code.startswith("if __name__"):
                return True
    return False


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def variables_set_in(line: str) -> set[str]:
    """Their names, and any other word in capitals."""
    code = line.partition("#")[0]
    bare = code.translate(_PADDING).replace("==", "")
    if "environ" not in code or not any(change in bare for change in _CHANGES):
        return set()
    start = code.rfind("environ", 0, code.find("] =") + 1 or None)
    return {word for word in code[max(start, 0) :].translate(_SEPARATORS).split() if word.isupper()}


def set_under_a_condition(above: list[str], statement: str) -> set[str]:
    """The variables that the lines `above` may set in one attempt, and not in the next."""
    indent = statement[: _indent(statement)]
    plain = (f"{indent}os.environ", f"{indent}del os.environ")
    return {name for line in above if not line.startswith(plain) for name in variables_set_in(line)}
