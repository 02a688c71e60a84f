"""Each parser gives a value or a clear error, whatever it is fed."""

import base64
import contextlib
import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodelaunch.cli.parsing import parse
from nodelaunch.control.commands import Notice
from nodelaunch.errors import LaunchError
from nodelaunch.spec.agents import parse_filter
from nodelaunch.spec.commandflags import RunSpec, SubmitSpec
from nodelaunch.spec.envfile import apply_settings, parse_env_file
from nodelaunch.spec.hostfile import expand_counts, expand_nodes, parse_host_list, parse_hostfile
from nodelaunch.spec.jobfile import parse_job_file
from nodelaunch.spec.values import parse_ranges
from nodelaunch.spec.world import decode_world_info
from nodelaunch.transport.frames import FrameReader, Output, frame
from nodelaunch.wording import format_ranges

PIECES = [*"[],-:@=#'\"$~{}() \n\t\0²٣", "a", "n1", "0", "7", "9" * 12, "9" * 5000, "slots=", "(x"]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
HOSTS = parse_hostfile("a slots=2\nn1\n", "hosts")
JOB_FILE = "time = {0}\n[roles.a]\ncommand = {0}\nenv = {{ {0} = 1 }}\nafter = {0}\n"
PARSERS = {
    "world info": (decode_world_info, LaunchError),
    "hostfile": (lambda text: parse_hostfile(text, "f"), LaunchError),
    "host list": (parse_host_list, LaunchError),
    "filter": (lambda text: parse_filter(text, "--include", HOSTS), LaunchError),
    "env file": (lambda text: apply_settings({}, parse_env_file(f"A={text}", "f")), LaunchError),
    "job file": (lambda text: parse_job_file(JOB_FILE.format(json.dumps(text)), "f"), LaunchError),
    "node list": (expand_nodes, ValueError),
    "counts": (expand_counts, ValueError),
    "core list": (parse_ranges, ValueError),
}


def assert_value_or_clear_error(read, text, kind):
    try:
        read(text)
    except kind as error:
        assert type(error) is kind and 10 < len(str(error)) < 600 and "\n" not in str(error)
        assert kind is LaunchError or str(error).startswith("expected")


@pytest.mark.parametrize("name", PARSERS)
@settings(max_examples=300)
@given(text=TEXT)
def test_any_text(name, text):
    read, kind = PARSERS[name]
    assert_value_or_clear_error(read, text, kind)


@pytest.mark.parametrize("name", PARSERS)
@pytest.mark.parametrize("unit", ["[", "n[1-9]", "a,", "$A", " ", "0-65535,", "'", "\r", "a@"])
def test_work_on_long_repetitive_text_grows_no_faster_than_the_text(name, unit):
    read, kind = PARSERS[name]

    def calls(times):
        count = itertools.count()
        sys.setprofile(lambda *_: next(count))
        try:
            assert_value_or_clear_error(read, unit * times, kind)
        finally:
            sys.setprofile(None)
        return next(count)

    calls(2_000)  # the first compiles its regular expressions
    assert calls(2_000) <= 2.5 * calls(1_000)


@given(JSON)
def test_any_json_as_world_info(value):
    text = base64.urlsafe_b64encode(json.dumps(value).encode()).decode()
    assert_value_or_clear_error(decode_world_info, text, LaunchError)


@pytest.mark.parametrize("kind", [RunSpec, SubmitSpec])
@settings(max_examples=40)
@given(text=TEXT)
def test_any_value_of_any_flag_is_refused_or_travels_unchanged(kind, text):
    accepted = [name for name, option in kind.declared().items() if option.accepts(text)]
    assert "role" in accepted  # which takes any text
    for name in accepted:
        spec = parse(kind, [f"--{name}={text}", "--", text], {})
        assert spec.words == (text,) and (spec.given[name] == (text,) or "~" in text)
        for again in (parse(kind, spec.argv(), {}), kind.from_argv(spec.argv())):
            assert (again.given, again.words) == (spec.given, spec.words)


def test_huge_results_are_refused_before_they_are_built():
    with pytest.raises(ValueError, match="at most 65,536"):
        expand_nodes("n[1-999999999]")
    with pytest.raises(LaunchError, match="128 KiB"):
        apply_settings({"A": "x"}, parse_env_file("A=$A$A\n" * 100, "f"))


@given(st.sets(st.integers(0, 300), min_size=1))
def test_core_lists_round_trip(numbers):
    assert parse_ranges(format_ranges(numbers)) == tuple(sorted(numbers))


@given(st.binary(max_size=30), st.binary(min_size=1), TEXT, st.integers(1, 200))
def test_frames_survive_any_noise(noise, output, text, times):
    message = Notice("info", (text + "@nl@") * times)
    wire = b"@nl@9 " + noise + b"\n" + noise
    wire += frame("0", Output(2, output * times)) + frame("0", message)
    decoder, frames = FrameReader(), []
    for line in wire.split(b"\n"):
        with contextlib.suppress(ValueError):
            frames.append(decoder.feed(line))
    ours = [found[1] for found in frames if found and found[0] == "0"]
    assert ours == [Output(2, output * times), message]
