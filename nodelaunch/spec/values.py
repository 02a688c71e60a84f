"""Parsers for the values of flags. Each raises ValueError with what it expected."""

from __future__ import annotations

import re
import shlex
import signal
import warnings
from collections.abc import Callable

MAX_NODES = 65_536
MAX_LOCAL_RANKS = 4_096
LARGEST = 65_535
EVERY_RANK = -1
LAST = -1
OWN_PID = -1
WRAPPER_FIELD = r"(?<!%q)\$?\{([a-z_]+)\}"  # %q{NAME} is Nsight's own
_MOST_TASKS = 100_000
_LEAST_AUTO_TIMEOUT = 120.0
_PADDING = " \t\n\"'"


def parse_ranges(text: str) -> tuple[int, ...]:
    spans = []
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-")]
        if len(ends) > 2 or not all(e.isascii() and e.isdigit() and len(e) < 10 for e in ends):
            raise ValueError("expected numbers and ranges, such as 0-3,8")
        first, last = int(ends[0]), int(ends[-1])
        if first > last or last > LARGEST:
            raise ValueError(f"expected rising ranges of numbers up to {LARGEST:,}")
        spans.append((first, last))
    numbers: list[int] = []
    for first, last in sorted(spans):
        if numbers and first <= numbers[-1]:
            raise ValueError(f"expected each number once ({first} is repeated)")
        numbers.extend(range(first, last + 1))
    return tuple(numbers)


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes"):
        return True
    if text.lower() in ("0", "false", "no", ""):
        return False
    raise ValueError("expected 1 or 0")


def integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.strip().removeprefix("-")
        if digits.isascii() and digits.isdigit() and len(digits) < 20 and low <= int(text) <= high:
            return int(text)
        raise ValueError(f"expected a whole number from {low:,} to {high:,}")

    return parse


def seconds(text: str) -> float:
    try:
        if 0 <= float(text) <= 1e9:
            return float(text)
    except ValueError:
        pass
    raise ValueError("expected a number of seconds, such as 30 or 0.5")


def percent(text: str) -> float:
    try:
        if 0 < (number := float(text.removesuffix("%"))) <= 100:
            return number
    except ValueError:
        pass
    raise ValueError("expected a percentage above 0 and up to 100, such as 2 or 0.5")


def hang_timeout(text: str) -> float:
    """For auto, the least that it may learn."""
    if text == "auto":
        return _LEAST_AUTO_TIMEOUT
    try:
        timeout = seconds(text.removeprefix("auto:"))
        if timeout or not text.startswith("auto"):
            return timeout
    except ValueError:
        pass
    raise ValueError("expected a number of seconds, such as 600, or auto, or auto:SECONDS")


def pattern(text: str) -> re.Pattern[str]:
    # Python reads grep's [[:digit:]] as a set of letters, and the line would pass unnoticed.
    if posix := re.search(r"\[:(al(num|pha)|blank|x?digit|lower|upper|punct|space):\]", text):
        raise ValueError(rf"expected a Python pattern, with \d, \s or a-z in place of {posix[0]}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            compiled = re.compile(text)
    except Warning as warning:  # such as "[[", which a later Python will read in another way
        raise ValueError(f"expected a backslash before a literal character ({warning})") from None
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"expected a regular expression ({error})") from None
    if compiled.search("") and compiled.search("\0"):
        raise ValueError("expected a regular expression that does not match every line")
    return compiled


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text

    return parse


def nonempty(text: str) -> str:
    if not text:
        raise ValueError("expected a value")
    return text


def unless_none(text: str) -> str | None:
    """DeepSpeed spells "off" as None."""
    return None if text == "None" else nonempty(text)


def pid_or_own(text: str) -> int:
    return OWN_PID if text == "own" else integer(0, 2**63)(text)


def address(text: str) -> str:
    bare = text.removeprefix("[").removesuffix("]")
    if not bare or not bare.isprintable() or " " in bare or bare.startswith("-"):
        raise ValueError("expected a host name or an IP address")
    return bare


def endpoint(text: str) -> tuple[str, int | None] | None:
    if not text.strip():
        return None
    host, colon, port = text.strip().rpartition(":")
    if not colon or text.endswith("]") or (":" in host and not host.endswith("]")):
        return address(text.strip()), None
    try:
        return address(host or "localhost"), integer(0, 65_535)(port)
    except ValueError:
        raise ValueError("expected HOST, HOST:PORT or [IPV6]:PORT") from None


def process_count(text: str) -> int | str:
    if text in ("auto", "cpu", "gpu"):
        return text
    if text == "xpu":
        raise ValueError("Intel GPUs cannot be counted without their runtime; expected a number")
    try:
        return integer(1, MAX_LOCAL_RANKS)(text)
    except ValueError as error:
        raise ValueError(f"{error}, or auto, cpu or gpu") from None


def node_range(text: str) -> tuple[int, int]:
    low, colon, high = text.partition(":")
    least, most = map(integer(1, MAX_NODES), (low, high if colon else low))
    if least > most:
        raise ValueError("expected N, or MIN:MAX with MIN no larger than MAX")
    return least, most


def settings(text: str) -> dict[str, str]:
    """Quotes may be left around a value or the whole, where no shell has read the line."""
    parts = (part.partition("=") for part in text.split(",") if part.strip(_PADDING))
    pairs = {key.strip(_PADDING): value.strip(_PADDING) for key, _, value in parts}
    if not all(key and value for key, value in pairs.items()):
        raise ValueError("expected KEY=VALUE,KEY=VALUE")
    return pairs


def signal_number(text: str) -> int:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    reserved = ("KILL", "STOP", "CHLD", "CONT", "TSTP", "PIPE", "SEGV", "BUS", "FPE", "ILL", "XFSZ")
    if name not in signal.Signals.__members__ or name[3:] in reserved:
        raise ValueError("expected a signal that can be forwarded, such as SIGUSR1")
    return signal.Signals[name]


def signal_numbers(text: str) -> frozenset[int]:
    return frozenset(map(signal_number, text.split(",")))


def null_handler(text: str) -> str:
    if text != "null":
        raise ValueError("torch's handlers do not run here, so use --log_dir; expected null")
    return text


def stream_choice(text: str) -> dict[int, int]:
    """torchrun's bits, 1 for stdout and 2 for stderr: for every rank, or by local rank."""
    if re.fullmatch("[0-3]", text):
        return {EVERY_RANK: int(text)}
    if not re.fullmatch("[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", text):
        raise ValueError("expected 1 (stdout), 2 (stderr), 3 (both), or by local rank: 0:1,1:3")
    return {int(pair[:-2]): int(pair[-1]) for pair in text.split(",")}


def rank_set(text: str) -> frozenset[int]:
    parts = {part.strip() for part in text.split(",")} - {""}
    try:
        numbers = parse_ranges(",".join(parts - {"last"})) if parts - {"last"} else ()
    except ValueError:
        raise ValueError("expected ranks such as 0,4-7,last") from None
    return frozenset(numbers).union([LAST] if "last" in parts else [])


def rank_or_none(text: str) -> int | None:
    return None if text == "none" else integer(0, MAX_NODES * MAX_LOCAL_RANKS)(text)


def needles(text: str) -> tuple[str, ...]:
    """Two commas stand for one within a needle."""
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(",") if part)


def prefix_template(text: str) -> str:
    """Brings $rank to the form ${rank}, and torchrun's ${hostname} to ${host}."""
    known = ("host", "rank", "local_rank", "role_name", "time")

    def normal(field: re.Match[str]) -> str:
        name = field[1] or field[2]
        name = "host" if name == "hostname" else name
        if name not in known:
            raise ValueError("expected fields among " + ", ".join(f"${{{n}}}" for n in known))
        return f"${{{name}}}"

    return re.sub(r"\$(?:\{(\w+)\}|([a-z_]+))", normal, text)


def size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,14}) ?([KMGT]?)I?B?", text.upper())
    if not match:
        raise ValueError("expected a size such as 100M or 2G")
    return int(match[1]) << 10 * " KMGT".index(match[2] or " ")


def default_logs_specs(text: str) -> str:
    if text != "default":
        raise ValueError("plug-ins do not run here, so use --log_dir and --tee; expected default")
    return text


def no_autotuning(text: str) -> str:
    if text:
        raise ValueError("tune with deepspeed, and launch the config that it finds; expected none")
    return text


def module_names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("expected names of modules, such as torch,torch._dynamo")
    return names


def shell_words(text: str) -> list[str]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.whitespace += "\N{NO-BREAK SPACE}"  # as pasted from a web page
    try:
        return list(words)
    except ValueError:
        raise ValueError("expected words with their quotes closed") from None


def wrapper(text: str) -> list[str]:
    if not (words := shell_words(text)):
        raise ValueError("expected a command, such as 'nsys profile -o out.{rank}'")
    # ${RANK} may be meant for a shell of the wrapper's own, but {RANK} is a slip.
    fields = {*re.findall(WRAPPER_FIELD, text), *re.findall(r"(?<![$q])\{(\w*RANK)\}", text)}
    if not fields <= {"rank", "local_rank", "host", "attempt"}:
        raise ValueError("expected fields among {rank}, {local_rank}, {host} and {attempt}")
    return words


def variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    plain = name if equals else name.replace("*", "_").replace("?", "_")
    if not (plain.isascii() and plain.isidentifier()):
        raise ValueError("expected NAME, NAME=VALUE, or a pattern such as HF_*")
    return name, value if equals else None


def is_one_line(text: str) -> bool:
    """Not isprintable(), which refuses the joiners in emoji, and accents in the C locale."""
    return not re.search("[\0-\x1f\x7f-\x9f\u2028\u2029]", text)


def line(text: str) -> str:
    if not text or not is_one_line(text):
        raise ValueError("expected one line of text")
    return text


def slurm_option(text: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z-]*(=.+)?", line(text)):
        raise ValueError("expected a long option, such as --mail-type=END")
    return text


def array_tasks(text: str) -> tuple[int, ...]:
    tasks: set[int] = set()
    for part in re.sub("%[0-9]+$", "", text).split(","):
        match = re.fullmatch("([0-9]{1,7})(?:-([0-9]{1,7})(?::([1-9][0-9]{0,6}))?)?", part)
        span = match and range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if not span or len(tasks) + len(span) > _MOST_TASKS:
            raise ValueError(f"expected up to {_MOST_TASKS:,} tasks, such as 0-9, 1,3 or 0-99:2%4")
        tasks.update(span)
    return tuple(sorted(tasks))
