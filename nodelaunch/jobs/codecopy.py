"""--copy_code: the repository as it is at submission, in the job's folder."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nodelaunch.errors import LaunchError
from nodelaunch.spec.commandflags import SubmitSpec
from nodelaunch.system.programs import COPY_MARK, ask, find_repository
from nodelaunch.wording import amount, quoted

_NEVER = {"__pycache__", "nodelaunch-jobs"}
_OUTPUTS = ("log_dir", "enable_each_rank_log", "snapshot_dir", "resume_from", "metrics_file")


class CodeCopy(NamedTuple):
    root: str
    target: str
    files: frozenset[str]  # This field and the next hold paths relative to the repository.
    ignored: frozenset[str]  # data and environments: linked to, so that relative paths still work

    def moved(self, path: str) -> str:
        """Where the copy has it; itself if it has not."""
        name = os.path.relpath(os.path.realpath(path), self.root)
        is_copied = name in (".", *self.files) or any(f.startswith(f"{name}/") for f in self.files)
        return os.path.normpath(f"{self.target}/{name}") if is_copied else path

    @property
    def workdir(self) -> str:
        return os.path.normpath(f"{self.target}/{os.path.relpath(os.getcwd(), self.root)}")

    def adapt(self, spec: SubmitSpec, environ: Mapping[str, str]) -> SubmitSpec:
        """The launcher's own outputs stay where the user has asked for them."""
        outputs = {n: os.path.abspath(path) for n in _OUTPUTS if (path := getattr(spec, n))}
        given = spec.replace(**outputs).given
        own = dict(spec.env).get("PYTHONPATH") or environ.get("PYTHONPATH", "")
        # An editable install of the repository would be imported from the original.
        editable = [self.moved(path) for path in sys.path[1:] if path and self.moved(path) != path]
        paths = dict.fromkeys([*(self.moved(path) for path in own.split(":") if path), *editable])
        if paths:
            given["env"] = (*given.get("env", ()), f"PYTHONPATH={':'.join(paths)}")
        if spec.container:
            given["mount"] = (*given.get("mount", ()), self.root)
        return SubmitSpec(given, list(map(self._moved_word, spec.words)))

    def _moved_word(self, word: str) -> str:
        """A file's absolute path, alone or after a flag. A folder may be meant for output."""
        flag, path = word.split("=", 1) if word[:1] == "-" and "=" in word else ("", word)
        if os.path.isabs(path) and os.path.isfile(path):
            return f"{flag}={self.moved(path)}" if flag else self.moved(path)
        return word

    def make(self) -> None:
        # Private, as an untracked .env may have relied on a private folder.
        os.mkdir(self.target, 0o700)
        with open(f"{self.target}/{COPY_MARK}", "wb") as mark:
            mark.write(os.fsencode(self.root))
        for name in sorted(self.files | self.ignored):
            source, copy = f"{self.root}/{name}", f"{self.target}/{name}"
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if name in self.ignored:
                os.symlink(source, copy)
            elif os.path.islink(source):
                os.symlink(self.moved(os.path.realpath(source)), copy)
            else:
                shutil.copy2(source, copy)
        os.makedirs(self.workdir, exist_ok=True)


def plan_copy(spec: SubmitSpec, job_folder: str, environ: Mapping[str, str]) -> CodeCopy:
    """Raises what is wrong before anything is written."""
    if not (root := find_repository(os.getcwd())):
        raise LaunchError("--copy_code copies a git repository, and this is none; run git init")
    outputs = [os.path.dirname(job_folder), *filter(None, (getattr(spec, n) for n in _OUTPUTS))]
    skipped = tuple(os.path.relpath(os.path.realpath(path), root) + "/" for path in outputs)

    def untracked(*options: str) -> frozenset[str]:
        return frozenset(
            name
            for name in _list_files(root, ("--others", *options), environ)
            if not f"{name}/".startswith(skipped) and _NEVER.isdisjoint(name.split("/"))
        )

    files = untracked().union(_list_files(root, ("--cached",), environ))
    sizes = {name: os.lstat(f"{root}/{name}").st_size for name in files}
    if (total := sum(sizes.values())) > spec.copy_code_limit:
        largest = sorted(sizes, key=lambda name: -sizes[name])[:3]
        raise LaunchError(
            f"--copy_code would copy {amount(total)}, over its limit of "
            f"{amount(spec.copy_code_limit)}. The largest files are "
            f"{', '.join(f'{quoted(name)} ({amount(sizes[name])})' for name in largest)}; "
            "put them in .gitignore, or raise --copy_code_limit"
        )
    ignored = untracked("--ignored", "--directory")
    # Git also lists the files of a folder that holds nothing but ignored ones.
    ignored = frozenset(n for n in ignored if ignored.isdisjoint(_parents(n)))
    copy = CodeCopy(root, f"{job_folder}/code", files, ignored)
    if spec.runs_file and not spec.is_job_file and copy.moved(spec.words[0]) == spec.words[0]:
        problem = f"{quoted(spec.words[0])} is ignored by git, or lies outside {root}"
        raise LaunchError(f"--copy_code would not copy the script: {problem}")
    return copy


def _parents(name: str) -> Iterator[str]:
    while name := os.path.dirname(name):
        yield name


def _list_files(root: str, options: tuple[str, ...], environ: Mapping[str, str]) -> Iterator[str]:
    command = ["git", "-C", root, "ls-files", "-z", "--exclude-standard", *options]
    if (answer := ask(command, environ, errors="surrogateescape")).problem:
        raise LaunchError(f"--copy_code: git has failed: {answer.problem}")
    for name in {name.rstrip("/") for name in answer.out.split("\0")} - {""}:
        path = f"{root}/{name}"
        if "--ignored" in options or os.path.islink(path) or os.path.isfile(path):
            yield name
        elif os.path.exists(f"{path}/.git"):  # a submodule, or another repository
            inside = _list_files(path, ("--cached", "--others"), environ)
            yield from (f"{name}/{inner}" for inner in inside)
