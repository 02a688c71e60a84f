"""What a standby imports early is what the script's own import would have given."""

import os

import pytest

from nodelaunch.agent.importguess import guess_steps
from nodelaunch.plan.ranks import RankPlan

from warm import FAILS_ONCE, await_standbys, install, restart

READS = "SEEN = os.environ.get('KNOB')"
RESULT = FAILS_ONCE + "print(first.EARLY, lib.EARLY, lib.SEEN)"


def promoted(box, library, source, *flags):
    """The job, after `source` has run in a promoted rank. `first` is imported before it."""
    install(box, first="VALUE = 1", lib=library)
    return restart(
        box, box.launch(1, f"import first\n{source}{RESULT}", "--max_restarts=1", *flags)
    )


@pytest.mark.parametrize(
    ("library", "source", "seen"),
    [
        (READS, "assert 'KNOB' not in os.environ; os.environ['KNOB'] = 'on'; import lib", "on"),
        (READS, "os.environ.setdefault('KNOB', 'a' + 'b'.upper()); import lib", "aB"),
        (READS, "import lib; os.environ['KNOB'] = str(ATTEMPT)", "None"),
        ("SEEN = os.environ.get('HOME')", "del os.environ['HOME']; import lib", "None"),
        ("SEEN = os.environ['TORCHELASTIC_RESTART_COUNT']", "import lib", "1"),
        ("SEEN = os.environ['LOCAL_RANK']", "import lib", "0"),
        ("SEEN = [k for k, _ in os.environ.items() if k == 'RANK']", "import lib", "['RANK']"),
        ("SEEN = os.getcwd()", "os.chdir('/tmp'); import lib", "/tmp"),
        ("SEEN = sys.argv[1:]", "sys.argv.append('-x'); import lib", "['-x']"),
        ("SEEN = 'more' in sys.path", "sys.path.append('more'); import lib", "True"),
        (
            "os.environ['KNOB'] = 'theirs'",
            "os.environ['KNOB'] = 'mine'; import lib; lib.SEEN = os.environ['KNOB']",
            "theirs",
        ),
        ("sys.path.insert(0, '/x')", "import lib; lib.SEEN = sys.path[0]", "/x"),
        ("SEEN = 0", "sys.path.append(['no path']); import lib", "0"),
        ("SEEN = 0", "def lazy():\n global lib\n import lib\nlazy()", "0"),
    ],
)
def test_import_is_early_and_sees_what_the_script_had_done(box, library, source, seen):
    job = promoted(box, library, source)
    assert job.out == f"True True {seen}\n" and "stop short" not in job.err


@pytest.mark.parametrize(
    ("library", "source", "seen", "why"),
    [
        (READS, "os.environ['KNOB'] = f'try{ATTEMPT}'; import lib", "try1", "computes KNOB"),
        ("SEEN = bool(int(os.environ['MASTER_PORT']))", "import lib", "True", "reads MASTER_PORT"),
        (
            "ENV = dict(os.environ)",
            "import lib; lib.SEEN = lib.ENV['MASTER_PORT'] == os.environ['MASTER_PORT']",
            "True",
            "keeps a copy of the environment",
        ),
        ("from first import VALUE as SEEN", "first.VALUE = 2; import lib", "2", "sets first.VALUE"),
        (
            "import first; SEEN = hasattr(first, 'NEW')",
            "setattr(first, 'NEW', 1); import lib",
            "True",
            "sets first.NEW",
        ),
        (
            "try: import decimal as SEEN\nexcept ImportError: SEEN = 'blocked'",
            "sys.modules['decimal'] = None; import lib",
            "blocked",
            "replaces the module decimal",
        ),
        (
            "from mine import SEEN",
            "open('mine.py', 'w').write(f'SEEN = {10**ATTEMPT}'); import lib",
            "10",
            "imports your own module mine",
        ),
        (
            "import random; random.random()",
            "import random; random.seed(1); import lib; lib.SEEN = random.randrange(1000)",
            "867",
            "changes Python's random stream",
        ),
        (
            "import logging; logging.basicConfig(level=40)",
            "import logging as l; l.basicConfig(level=10); import lib; lib.SEEN = l.root.level",
            "10",
            "changes the root logger",
        ),
        (
            "import subprocess as s; SEEN = bool(s.Popen(['sleep', '200']))",
            "import lib",
            "True",
            "starts a process",
        ),
        (
            "import first; SEEN = first.Kind.fast",
            "first.Kind.fast = 2; import lib",
            "2",
            "Kind.fast",
        ),
        (
            "import first; SEEN = first.TABLE",
            "first.TABLE['k'] = 2; import lib",
            "{'k': 2}",
            "TABLE.k",
        ),
        ("SEEN = 0", "os.environ = dict(os.environ); import lib", "0", "sets os.environ"),
        ("os.chdir('/'); SEEN = 0", "import lib", "0", "changes sys.argv or the current folder"),
        ("SEEN = open('lib.log', 'w').write('x')", "import lib", "1", "overwrites"),
        (
            "import first; SEEN = first.LIST.pop()",
            "first.LIST.append(3); import lib",
            "3",
            "raises IndexError",
        ),
    ],
)
def test_standby_stops_short_of_an_import_that_could_differ(box, library, source, seen, why):
    install(box, first="VALUE = 1; LIST = []; TABLE = {}\nclass Kind: fast = 1", lib=library)
    job = box.launch(1, f"import first\n{source}{RESULT}", "--max_restarts=1", "--linger=0")
    assert restart(box, job).out == f"True False {seen}\n"
    assert "standbys stop short of importing lib: " in job.err and why in job.err


def test_library_that_opens_the_gpu_is_left_out(box):
    # A stand-in for torch.cuda, as this machine may have no GPU to open.
    opens = "sys.modules['torch.cuda'] = sys.modules[__name__]; _initialized = SEEN = True"
    job = promoted(box, opens, "import lib")
    assert job.out == "True False True\n" and "lib: it opens the GPU" in job.err


@pytest.mark.parametrize(
    "source",
    [
        "if ATTEMPT: os.environ['KNOB'] = 'on'\nimport lib",
        "os.environ['KNOB'] = 'on' if os.path.exists('marks/fail') else 'off'\nimport lib",
        "ATTEMPT and os.environ.update(KNOB='on')\nimport importlib as i\n"
        "lib = i.import_module('lib')",
    ],
)
def test_rank_starts_again_cold_when_the_script_does_the_unforeseen(box, source):
    job = promoted(box, READS, source)
    assert job.out == "False False on\n" and "restart 2" not in job.err
    assert "started again cold: lib was imported early, but the script sets KNOB" in job.err


@pytest.mark.parametrize(
    ("library", "source", "seen"),
    [
        ("SEEN = sys.argv[1:]", "ATTEMPT and sys.argv.append('-r')", "['-r']"),
        ("SEEN = os.getcwd()", "os.chdir(['/', '/tmp'][ATTEMPT])", "/tmp"),
        ("SEEN = open('told').read()", "print(ATTEMPT, end='', file=open('told', 'w'))", "1"),
        (
            "import random; SEEN = random.randrange(1000)",
            "import random; ATTEMPT and random.seed(1)",
            "137",
        ),
    ],
)
def test_other_arguments_folders_files_and_seeds_also_mean_a_cold_start(box, library, source, seen):
    job = promoted(box, library, f"{source}\nimport lib")
    assert job.out == f"False False {seen}\n" and "started again cold" in job.err


def test_later_standbys_stop_short_of_what_went_wrong(box):
    install(box, first="", lib=READS)
    source = """
        import first
        os.environ["KNOB"] = "abc"[ATTEMPT]
        import lib
        print(first.EARLY, lib.SEEN)
        await_mark(f"fail{ATTEMPT}")
        sys.exit(ATTEMPT < 2)
    """
    job = box.launch(1, source, "--max_restarts=2")
    for attempt in range(3):
        await_standbys(job, attempt + 1)
        box.mark(f"fail{attempt}")
    assert job.wait() == 0 and job.out.splitlines() == ["False a", "False b", "True c"]


def test_rank_that_has_peers_by_then_is_not_started_again_and_the_user_is_told(box):
    source = (
        "import socket; s = socket.socket(); ATTEMPT and os.environ.update(KNOB='1'); import lib"
    )
    job = promoted(box, READS, source)
    assert job.out == "True True None\n" and "warning: lib was imported early, but" in job.err


@pytest.mark.parametrize(
    ("file", "text", "out"),
    [
        ("mine.py", "import lib; WORD = 'edited'", "edited True None"),
        ("mine.py", "import os; os.environ['KNOB'] = 'x'; import lib; WORD = 0", "0 False x"),
        ("mine.py", "import sys; WORD = 'li' + 'b' in sys.modules", "False False None"),
        ("site-packages/lib.py", "EARLY, SEEN = False, 'upgraded'", "old False upgraded"),
        ("site-packages/extra.py", "", "old False None"),
        ("lib.py", "EARLY, SEEN = False, 'shadowed'", "old False shadowed"),
    ],
)
def test_edited_files_are_read_afresh(box, file, text, out):
    install(box, lib=READS)
    box.write("mine.py", "import lib; WORD = 'old'")
    source = "import mine, lib" + FAILS_ONCE + "print(mine.WORD, lib.EARLY, lib.SEEN)"
    job = box.launch(1, source, "--max_restarts=1")
    await_standbys(job)
    box.write(file, text)
    assert restart(box, job).out == out + "\n"


@pytest.mark.parametrize("how", ["path", "link", "program"])
def test_editable_installs_and_the_program_itself_are_the_users_code(box, how):
    install(box, lib="")
    home = "site-packages" if how == "program" else "src"
    main = "from probe import *; import mine, lib" + FAILS_ONCE + "assert lib.EARLY"
    box.write(f"{home}/mine/train.py", main)
    if how == "link":
        os.symlink(box.path / "src/mine", box.path / "site-packages/mine")
    elif how == "path":
        box.env["PYTHONPATH"] += f":{box.path}/src"
    words = ["-m", "mine.train"] if how == "program" else [box.write("train.py", main)]
    marking = "import os; open('marks/imports', 'a').write('x'); import lib"
    box.write(f"{home}/mine/__init__.py", marking)
    job = box.start("--max_restarts=1", *words)
    await_standbys(job)
    assert box.read("imports") == "x"
    restart(box, job)
    assert box.read("imports") == "xx"


def test_tracebacks_and_warnings_show_nothing_of_the_launcher(box):
    install(box, old="import warnings; warnings.warn('old', stacklevel=2)", bad="1 / 0")
    script = box.script("import old\ntry: import absent\nexcept ImportError: import bad")
    plain, recorded = (
        box.run("-q", f"--max_restarts={n}", "--no_restart_codes=1", script).err for n in (0, 1)
    )
    assert plain.partition("nodelaunch:")[0] == recorded.partition("nodelaunch:")[0]
    assert "train.py:2: UserWarning" in plain


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import a.b, c\nfrom d import e\ndef f(): import g", ["a.b", "c", "d"]),
        ("import a\nfrom own.part import x\nimport d", ["a", "b", "c", "d"]),
        ("import a\nRANK = os.environ['RANK']\nimport b", ["a", "b"]),
        ("import a\nos.environ['X'] = 'y'\nimport b", ["a", "b y"]),
        ("import a\nos.environ['X'] = y\nimport b", ["a"]),
        ("import a\nos.environ.update(X='y')\nimport b", ["a"]),
        ("import a\nsys.path.append('x')\nimport b", ["a"]),
        ("import a\nif x: a.f = g\nimport b", ["a"]),
        ("import a\n((", []),
    ],
)
def test_spare_guesses_the_imports_from_the_source(box, source, expected):
    box.write("own/__init__.py", "import b")
    box.write("own/part.py", "from .other import y")
    box.write("own/other.py", "import c; from . import part")
    plan = RankPlan(0, 0, "", ("python", "-u", box.write("train.py", source)), *[None] * 7)
    steps = guess_steps(plan)
    assert [" ".join([s["module"], *s["variables"].values()]) for s in steps] == expected
