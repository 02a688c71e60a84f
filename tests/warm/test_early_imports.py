"""A standby imports only known libraries, and gets what the script's own import would have."""

import os

import pytest

from nodelaunch.spec.plan import RankPlan
from nodelaunch.warm.imports import guess_steps
from nodelaunch.worker.libraries import KNOWN

from harness import ROOT
from standbys import FAILS_ONCE, await_standbys, install, restart

READS = "SEEN = os.environ.get('KNOB')"
DRAWS = "import random; SEEN = random.randrange(1000)"
RESULT = FAILS_ONCE + "print(trl.EARLY, peft.EARLY, peft.SEEN)"


def promoted(box, library, source, *flags):
    """The job, after `source` has run in a promoted rank. trl is imported before it."""
    install(box, trl="VALUE = 1; LIST = []", peft=library)
    source = f"print('x', end='', file=open('tops', 'a'))\nimport trl\n{source}{RESULT}"
    job = restart(box, box.launch(1, source, "--max_restarts=1", "--linger=0", *flags))
    assert (box.path / "tops").read_text() == "xx", "the script's top has run twice in one attempt"
    return job


@pytest.mark.parametrize(
    ("library", "source", "seen"),
    [
        (READS, "assert 'KNOB' not in os.environ\nos.environ['KNOB'] = 'on'\nimport peft", "on"),
        (READS, "os.environ.setdefault('KNOB', 'a b')  # why\nimport peft", "a b"),
        (READS, "import peft; os.environ['KNOB'] = str(ATTEMPT)", "None"),
        (READS, "os.environ['OTHER'] = str(time.time())\nimport peft", "None"),
        ("SEEN = os.environ.get('HOME')", "del os.environ['HOME']; import peft", "None"),
        ("SEEN = os.environ['TORCHELASTIC_RESTART_COUNT']", "import peft", "1"),
        ("SEEN = os.environ['LOCAL_RANK']", "import peft", "0"),
        ("SEEN = [k for k, _ in os.environ.items() if k == 'RANK']", "import peft", "['RANK']"),
        ("SEEN = os.getcwd()", "os.chdir('/tmp'); import peft", "/tmp"),
        ("SEEN = 'more' in sys.path", "sys.path.append('more'); import peft", "True"),
        ("SEEN = 0", "sys.path.append(['no path']); import peft", "0"),
        (f"{DRAWS} < 1000", "import peft\nimport random; random.seed(1)", "True"),
        ("SEEN = 0", "def lazy():\n global peft\n import peft\nlazy()", "0"),
    ],
)
def test_import_is_early_and_sees_what_the_script_had_done(box, library, source, seen):
    job = promoted(box, library, source)
    assert job.out == f"True True {seen}\n" and "standbys" not in job.err


@pytest.mark.parametrize(
    ("library", "source", "seen", "why"),
    [
        (READS, "os.environ['KNOB'] = f'try{ATTEMPT}'", "try1", "KNOB, which the script computes"),
        (READS, "os.environ['KNOB'] = str(ATTEMPT); zero = '0'", "1", "script computes"),
        (READS, "if ATTEMPT: os.environ['KNOB'] = 'on'", "on", "script computes"),
        (READS, "if not ATTEMPT:\n    os.environ['KNOB'] = 'on'", "None", "script computes"),
        (READS, "ATTEMPT and os.environ.update(KNOB='on')", "on", "script computes"),
        (
            READS,
            "os.environ['KNOB'] = {1: 'b'}.get(ATTEMPT or 'KNOB', 'a')",
            "b",
            "script computes",
        ),
        (READS, "import helper", "None", "script computes"),
        ("from trl import VALUE; SEEN = VALUE()", "import patches", "2", "sets trl.VALUE"),
        (READS, "import project", "1", "script computes"),
        ("SEEN = bool(int(os.environ['MASTER_PORT']))", "", "True", "reads MASTER_PORT"),
        ("ENV = dict(os.environ); SEEN = ENV['MASTER_PORT'] > ''", "", "True", "keeps a copy"),
        ("from trl import VALUE; SEEN = VALUE()", "trl.VALUE = lambda: 2", "2", "sets trl.VALUE"),
        (
            "try: import decimal as SEEN\nexcept ImportError: SEEN = 'blocked'",
            "sys.modules['decimal'] = None",
            "blocked",
            "blocks the module decimal",
        ),
        (
            "try: from mine import SEEN\nexcept Exception: SEEN = 'missing'",
            "open('mine.py', 'w').write(f'SEEN = {10**ATTEMPT}')",
            "10",
            "mine is your own code",
        ),
        (DRAWS, "import random; random.seed(1)", "137", "draws random numbers"),
        ("import subprocess as s; SEEN = bool(s.Popen(['sleep', '200']))", "", "True", "a process"),
        ("import trl; SEEN = trl.LIST.pop()", "trl.LIST.append(3)", "3", "raises IndexError"),
    ],
)
def test_standby_leaves_out_an_import_that_could_differ(box, library, source, seen, why):
    install(box, project="os.environ['KNOB'] = os.environ['TORCHELASTIC_RESTART_COUNT']")
    install(box, patches="import trl\ntrl.VALUE = lambda: 2\nimport peft")
    box.write("helper.py", "from probe import *\nif not ATTEMPT:\n\n    os.environ['KNOB'] = 'a'")
    job = promoted(box, library, f"{source}\nimport peft")
    assert job.out == f"True False {seen}\n" and why in job.err


def test_variable_that_native_code_reads_is_not_guessed(box):
    pytest.importorskip("numpy")
    source = """
early = "numpy" in sys.modules
os.environ["OPENBLAS_NUM_THREADS"] = str(1 + ATTEMPT)
import numpy"""
    job = box.launch(1, source + FAILS_ONCE + "print(early)", "--max_restarts=1")
    assert restart(box, job).out == "False\n" and "may read OPENBLAS_NUM_THREADS" in job.err


def test_rest_of_a_library_is_warm_when_one_module_cannot_be(box):
    modules = {"peft/__init__": "", "peft/before": "", "trl": ""}
    modules["peft/after"] = "os.environ['SET_BY_TRAINER']"
    modules["peft/bad"] = "os.environ['MASTER_PORT']"
    modules["peft/needs_it"] = "try: from . import bad\nexcept Exception: EARLY = 'without it'"
    modules["peft/trainer"] = "from . import before, bad, needs_it\n"
    modules["peft/trainer"] += "os.environ['SET_BY_TRAINER'] = '1'; from . import after"
    install(box, **modules)
    source = "import peft.trainer, trl" + FAILS_ONCE
    source += "print(*(name for name, m in sys.modules.items() if vars(m).get('EARLY')))"
    job = restart(box, box.launch(1, source, "--max_restarts=1"))
    assert job.out == "peft peft.before peft.after trl\n"


def test_library_that_was_only_looked_for_is_not_imported(box):
    source = "import importlib.util as u, peft; u.find_spec('torchao')\n"
    source += "peft.SEEN = 'torchao' in sys.modules"
    install(box, torchao="")
    assert promoted(box, "", source).out == "True True False\n"


def test_installed_project_runs_only_when_the_rank_does(box):
    project = """
import glob, shutil, peft
NEWEST = max(glob.glob("step-*"), default=None)
shutil.rmtree("scratch", ignore_errors=True); os.mkdir("scratch")
"""
    install(box, peft="", project=project)
    source = "import project, peft; open('scratch/live', 'w'); print(project.NEWEST, peft.EARLY)"
    job = box.launch(1, source + FAILS_ONCE, "--max_restarts=1")
    await_standbys(job)
    assert (box.path / "scratch/live").exists()
    box.write("step-7", "")
    assert restart(box, job).out == "None False\nstep-7 True\n"


@pytest.mark.parametrize(
    ("file", "text", "out"),
    [
        ("mine.py", "import peft; WORD = 'edited'", "edited True None"),
        ("mine.py", "import os; os.environ['KNOB'] = 'x'; import peft; WORD = 0", "0 False x"),
        ("site-packages/peft.py", "EARLY, SEEN = False, 'upgraded'", "old False upgraded"),
        ("site-packages/extra.py", "", "old False None"),
        ("peft.py", "EARLY, SEEN = False, 'shadowed'", "old False shadowed"),
    ],
)
def test_edited_files_are_read_afresh(box, file, text, out):
    install(box, peft=READS)
    box.write("mine.py", "import peft; WORD = 'old'")
    source = "import mine, peft" + FAILS_ONCE + "print(mine.WORD, peft.EARLY, peft.SEEN)"
    job = box.launch(1, source, "--max_restarts=1")
    await_standbys(job)
    box.write(file, text)
    assert restart(box, job).out == out + "\n"
    assert ("a rank starts cold: " in job.err) == ("False" in out)


@pytest.mark.parametrize("how", ["path", "link", "beside the script", "with no __init__"])
def test_users_own_copy_of_a_known_library_is_the_users_code(box, how):
    install(box, trl="")
    home = "src" if how in ("path", "link") else "."
    box.write(f"{home}/datasets/coco.py", "open('marks/imports', 'a').write('x')")
    if how != "with no __init__":
        box.write(f"{home}/datasets/__init__.py", "")
    if how == "link":
        os.symlink(box.path / "src/datasets", box.path / "site-packages/datasets")
    box.env["PYTHONPATH"] += f":{box.path}/src" if how == "path" else ""
    job = box.launch(
        1, "import datasets.coco, trl" + FAILS_ONCE + "assert trl.EARLY", "--max_restarts=1"
    )
    await_standbys(job)
    assert box.read("imports") == "x"
    restart(box, job)
    assert box.read("imports") == "xx"


def test_no_frame_of_ours_is_under_an_import_hidden_or_not(box):
    walk = "import traceback; print([(f.filename, f.name) for f in traceback.extract_stack()])"
    install(box, trl=f"import warnings; warnings.warn('old', stacklevel=2); {walk}", peft="1 / 0")
    script = box.script("import trl\ntry: import absent\nexcept ImportError: import peft")
    plain, recorded = (
        box.run("-q", flag, "--no_restart_codes=1", script)
        for flag in ("--no_stack_hook", "--max_restarts=1")
    )
    assert plain.err.partition("nodelaunch:")[0] == recorded.err.partition("nodelaunch:")[0]
    assert "train.py:2: UserWarning" in plain.err and plain.out == recorded.out


def test_manual_lists_the_known_libraries():
    listed = (ROOT / "docs/restarts.md").read_text().partition("known libraries are")[2]
    assert set(listed.partition(".\n")[0].replace(",", " ").split()) - {"and"} == KNOWN


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch.nn, json\nfrom numpy import e\ndef f(): import trl", ["torch.nn", "numpy"]),
        ("import torch\nfrom own.part import x\nimport trl", ["torch", "peft", "scipy", "trl"]),
        ("import torch\nRANK = os.environ['RANK']\nimport trl", ["torch", "trl"]),
        ("import torch\nos.environ['X'] = 'y'\nimport trl", ["torch", "trl y"]),
        ("import torch\nos.environ['X'] = y\nimport trl", ["torch", "trl X"]),
        ("def f(): os.environ['X'] = 'y'\nimport torch\nf()\nimport trl", ["torch", "trl X"]),
        ("import torch, project, trl", ["torch", "trl Z"]),
        ("import torch\nos.environ.update(x)\nimport trl", ["torch"]),
        ("import torch\nsys.path.append('x')\nimport trl", ["torch"]),
        ("import torch\nif x: torch.f = g\nimport trl", ["torch"]),
        ("import torch\n((", []),
    ],
)
def test_spare_guesses_the_imports_from_the_source(box, monkeypatch, source, expected):
    box.write("own/__init__.py", "import peft")
    box.write("own/part.py", "from .other import y")
    box.write("own/other.py", "import scipy; from . import part")
    box.write("site-packages/project.py", "os.environ['Z'] = z; a.b = c")
    monkeypatch.syspath_prepend(box.path / "site-packages")
    plan = RankPlan(0, 0, "", ("python", "-u", box.write("train.py", source)), *[None] * 7)
    steps = guess_steps(plan, with_compiler=False)
    found = [" ".join([s["module"], *s["variables"].values(), *s["unsure"]]) for s in steps]
    assert found == expected


@pytest.mark.parametrize(
    ("rest", "is_imported"),
    [
        ("", True),
        ("torch.backends.cuda.matmul.allow_tf32 = True", True),
        ("torch.f = g; import trl", False),
        ("os.environ.update(x)", False),
    ],
)
def test_spare_imports_the_compiler_if_it_has_followed_the_whole_script(box, rest, is_imported):
    script = box.write("train.py", f"import torch\n{rest}")
    steps = guess_steps(RankPlan(0, 0, "", ("python", "-u", script), *[None] * 7), True)
    assert ("torch._inductor.compile_fx" in [step["module"] for step in steps]) == is_imported
