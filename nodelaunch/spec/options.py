"""How a flag is declared: once, as a typed attribute with its parser, default and help."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from nodelaunch.errors import LaunchError
from nodelaunch.spec.values import boolean
from nodelaunch.wording import closest, quoted

Value = str | int | float | bool | Sequence[str] | Mapping[str, str] | None  # of a flag, in Python
T = TypeVar("T")
D = TypeVar("D")
Self = TypeVar("Self", bound="Options")


class Option(Generic[T]):
    """One flag. Read through an `Options` instance, it is the flag's parsed value."""

    def __init__(
        self,
        group: str,
        metavar: str,
        parse: Callable[[str], Any],
        default: T,
        help: str,
        *,
        aliases: Sequence[str] = (),
        variables: Sequence[str] = (),
        pet: bool = False,
        bare: str | None = None,
        repeats: bool = False,
    ) -> None:
        self.group = group
        self.metavar = metavar  # empty for a switch
        self.parse = parse  # raises ValueError with what it expected
        self.default = default
        self.help = help
        self.aliases = tuple(aliases)
        self.variables = tuple(variables)  # where to look when the flag is absent
        self.pet = pet  # torchrun's flags also have PET_<FLAG>
        self.bare = bare  # the value of the flag when none follows it
        self.repeats = repeats

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        if self.pet:
            self.variables = (f"PET_{name.upper()}", *self.variables)

    def __get__(self, options: Options, owner: type) -> T:
        value: T = options.parsed.get(self.name, self.default)
        return value

    def __set__(self, options: Options, value: T) -> None:
        raise AttributeError("options are immutable; use replace()")

    @property
    def spellings(self) -> tuple[str, ...]:
        return (f"--{self.name}", *self.aliases)

    @property
    def is_path(self) -> bool:
        return self.metavar in ("DIR", "FILE", "PATH")

    def accepts(self, text: str) -> bool:
        try:
            self.parse(text)
        except ValueError:
            return False
        return True

    def texts_of(self, value: object) -> tuple[str, ...]:
        """A value from Python or TOML, as it would be typed. Empty for one that says "not this"."""
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        if isinstance(value, Sequence) and not isinstance(value, str):
            texts = tuple(map(str, value))
            join = shlex.join if self.metavar in ("'ARGS'", "COMMAND", "CMD") else ",".join
            return texts if self.repeats or not texts else (join(texts),)
        if isinstance(value, bool) and not self.metavar:
            return (str(int(value)),)
        if value is None or value is False:
            return ()
        return (self.bare or "true",) if value is True else (str(value),)

    def read(self, text: str, source: str | None = None) -> Any:
        try:
            return self.parse(text)
        except ValueError as error:
            where = source or f"--{self.name}"
            raise LaunchError(f"{where}: {error}, got {quoted(text)}") from None


class Group:
    """Declares the flags under one heading of --help."""

    def __init__(self, title: str) -> None:
        self.title = title

    def value(
        self, metavar: str, parse: Callable[[str], T], default: D, help: str, **more: Any
    ) -> Option[T | D]:
        return Option(self.title, metavar, parse, default, help, **more)

    def switch(self, help: str, **more: Any) -> Option[bool]:
        return Option(self.title, "", boolean, False, help, bare="1", **more)

    def repeated(
        self, metavar: str, parse: Callable[[str], T], help: str, **more: Any
    ) -> Option[tuple[T, ...]]:
        return Option(self.title, metavar, parse, (), help, repeats=True, **more)


class Options:
    """An immutable command line: the flags that were given, and the words after them.

    It keeps each flag's text, so `argv()` is the one form in which it travels to another process.
    """

    interleaved = False  # whether flags may also follow the words
    runs_a_script = False  # whether the words are a script and its arguments
    program: tuple[str, ...] = ()  # the words that come before the flags

    def __init__(
        self,
        given: Mapping[str, Sequence[str]] | None = None,
        words: Sequence[str] = (),
        origins: Mapping[str, str] | None = None,
        turned_off: Iterable[str] = (),
    ) -> None:
        """`origins` says where each flag that was not typed is from. A flag that is `turned_off`
        takes no value from a variable, from pyproject.toml or from a job file.
        """
        self.turned_off = frozenset(turned_off)
        self.given = {name: tuple(texts) for name, texts in (given or {}).items()}
        self.words = tuple(words)
        self.origins = {name: at for name, at in (origins or {}).items() if name in self.given}
        self.parsed: dict[str, Any] = {}
        declared = self.declared()
        for name, texts in self.given.items():
            option = declared[name]
            values = tuple(option.read(text) for text in texts)
            self.parsed[name] = values if option.repeats else values[-1]

    @classmethod
    def from_values(cls: type[Self], values: Mapping[str, object], words: Sequence[str]) -> Self:
        """From the keyword arguments of a Python function. False turns a flag off."""
        declared = cls.declared()
        for name in values.keys() - declared.keys():
            hint = "".join(f"did you mean {close}?" for close in closest(name, declared))
            raise LaunchError(f"there is no flag {quoted(name)}; {hint or 'see --help'}")
        turned_off = {name for name, value in values.items() if value is False}
        given = {n: declared[n].texts_of(v) for n, v in values.items() if n not in turned_off}
        return cls({n: texts for n, texts in given.items() if texts}, words, None, turned_off)

    @classmethod
    def declared(cls) -> dict[str, Option[Any]]:
        return {
            name: option
            for base in cls.__mro__
            for name, option in vars(base).items()
            if isinstance(option, Option)
        }

    @classmethod
    def spellings(cls) -> dict[str, Option[Any]]:
        return {flag: option for option in cls.declared().values() for flag in option.spellings}

    def replace(self: Self, **texts: object) -> Self:
        """A copy with these flags given as on a command line; None takes one away."""
        given = {name: value for name, value in self.given.items() if name not in texts}
        given.update({name: (str(text),) for name, text in texts.items() if text is not None})
        origins = {name: origin for name, origin in self.origins.items() if name not in texts}
        return self.with_flags(given, origins)

    def with_flags(
        self: Self, given: Mapping[str, Sequence[str]], origins: Mapping[str, str]
    ) -> Self:
        return type(self)(given, self.words, origins, self.turned_off)

    def turn_off(self: Self, names: Iterable[str]) -> Self:
        return type(self)(self.given, self.words, self.origins, {*self.turned_off, *names})

    def takes_default(self, name: str) -> bool:
        """Whether a default for that flag goes with this command, and with the flags it has."""
        return True

    def narrow(self, base: type[Self]) -> Self:
        """The part of this command line that `base` declares."""
        known = base.declared()
        return base({k: v for k, v in self.given.items() if k in known}, self.words, self.origins)

    def spelled(self, name: str) -> str:
        """A flag with its value, for a message."""
        text, origin = self.given[name][-1], self.origins.get(name)
        value = f" {text}" if self.declared()[name].metavar and len(text) < 20 else ""
        return f"--{name}{value}" + (f" (from {origin})" if origin else "")

    def argv(self) -> list[str]:
        declared = self.declared()
        flags = [
            f"--{name}" if not declared[name].metavar and text == "1" else f"--{name}={text}"
            for name, texts in self.given.items()
            for text in texts
        ]
        return [*flags, "--", *self.words]

    @classmethod
    def from_argv(cls: type[Self], argv: Sequence[str]) -> Self:
        """The inverse of `argv()`, which may have been called by another version."""
        end, declared = argv.index("--"), cls.declared()
        given: dict[str, list[str]] = {}
        for flag in argv[:end]:
            name, equals, text = flag.removeprefix("--").partition("=")
            if name not in declared:
                raise LaunchError(
                    f"its nodelaunch has no flag --{name}; install the same version everywhere"
                )
            given.setdefault(name, []).append(text if equals else "1")
        return cls(given, argv[end + 1 :])
