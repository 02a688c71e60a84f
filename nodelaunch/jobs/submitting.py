"""Writes a job's folder, and hands its script to sbatch."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Mapping

import nodelaunch
from nodelaunch.errors import LAUNCH_FAILED, NOT_FOUND, LaunchError
from nodelaunch.jobs.codecopy import plan_copy
from nodelaunch.jobs.entries import Record, make_folders, name_job_folder
from nodelaunch.record.formats import JOB_RECORD, VERSION
from nodelaunch.slurm.commands import Refused, sbatch
from nodelaunch.slurm.script import Site, job_name, render
from nodelaunch.snapshot.folder import check_owner, find_folder, identify_run
from nodelaunch.spec.commandflags import NOT_OF_ROLES, SubmitSpec
from nodelaunch.spec.envfile import match_patterns
from nodelaunch.spec.jobfile import Role, parse_job_file, place
from nodelaunch.spec.values import is_one_line
from nodelaunch.system.defaults import apply_defaults
from nodelaunch.system.files import read_typed_file, remove_folder, write_json
from nodelaunch.system.machine import slurm_version
from nodelaunch.system.programs import check_script, find_repository, read_commit, which
from nodelaunch.wording import quoted


def script_if_dry(spec: SubmitSpec, roles: list[Role], environ: Mapping[str, str]) -> str | None:
    """The script, if the flags or the job file ask for nothing more."""
    if not (spec.script_only or spec.dry_run):
        return None
    if spec.copy_code:
        raise LaunchError("--copy_code needs a job folder, which a dry run does not make; drop one")
    return render(_with_patterns_matched(spec, environ), _site(spec), roles, has_folder=False)


def submit_job(spec: SubmitSpec, roles: list[Role], environ: Mapping[str, str]) -> Record:
    spec = _with_patterns_matched(spec, environ)
    if spec.runs_file and not (roles or spec.container or spec.setup):
        check_script(spec.words[0], environ)  # now, and not after hours in the queue
    if spec.snapshot_dir and not (roles or spec.array or spec.container or spec.setup):
        _check_snapshot_folder(spec, spec.snapshot_dir)
    if not which("sbatch", environ):
        raise LaunchError(
            "Slurm's sbatch is not on PATH; submit from a login node, or use --script_only",
            NOT_FOUND,
        )
    if spec.script_only:
        raise LaunchError(f"{spec.spelled('script_only')} forbids submitting it; remove that key")
    if roles[1:] and (found := slurm_version(environ)) and found < (22, 5):
        raise LaunchError(
            "before Slurm 22.05, steps cannot share a job's GPUs and memory, and this is "
            f"{found[0]}.{found[1]:02}; submit each role as a job of its own, with --only"
        )
    site, original = _site(spec), spec.words[0]
    if copy := plan_copy(spec, site.folder, environ) if spec.copy_code else None:
        spec, site = copy.adapt(spec, environ), site._replace(workdir=copy.workdir)
    script = render(spec, site, roles)
    make_folders(site.folder, environ)
    try:
        if copy:
            copy.make()
        _note_submission(spec, original, site.folder, environ)
        # Private, as it holds the values of --env.
        with open(
            os.open(f"{site.folder}/job.sbatch", os.O_WRONLY | os.O_CREAT, 0o600), "wb"
        ) as file:
            file.write(os.fsencode(script))
        id = sbatch(f"{site.folder}/job.sbatch", script, environ)
    except (Refused, OSError):
        remove_folder(site.folder)
        raise
    record = Record("slurm", id, job_name(spec), site.folder, time.time(), spec.array or ())
    try:
        record.save(environ)
    except OSError as error:
        problem = (
            f"job {record.id} is submitted, but its record cannot be written ({error.strerror})"
        )
        raise LaunchError(f"{problem}; watch it with squeue", LAUNCH_FAILED) from None
    return record


def _check_snapshot_folder(spec: SubmitSpec, base: str) -> None:
    """Now, and not after hours in the queue. The agents check again, and take its lock."""
    run = identify_run(spec, task="")
    with contextlib.suppress(OSError):  # the nodes may see what this host does not
        check_owner(find_folder(os.path.abspath(base), run), run)


def _note_submission(
    spec: SubmitSpec, script: str, folder: str, environ: Mapping[str, str]
) -> None:
    """The first line of the job record. Each task of an array starts its own from it."""
    root = find_repository(os.getcwd())
    commit, dirty = (read_commit(root, script, environ) if root else None) or (None, None)
    fields = {"commit": commit, "dirty": dirty, "copy": spec.copy_code or None}
    event = {"version": VERSION, "event": "submitted", "time": time.time(), **fields}
    write_json(f"{folder}/{JOB_RECORD}", event)


def _with_patterns_matched(spec: SubmitSpec, environ: Mapping[str, str]) -> SubmitSpec:
    texts = [
        name if value is None else f"{name}={value}"
        for name, value in match_patterns(spec.env, environ)
    ]
    return SubmitSpec({**spec.given, "env": texts}, spec.words, spec.origins) if spec.env else spec


def _site(spec: SubmitSpec) -> Site:
    folder = name_job_folder(spec.job_dir, job_name(spec))
    if "\\" in folder or not is_one_line(folder):
        raise LaunchError(f"Slurm cannot log to {quoted(folder, 300)}; name another --job_dir")
    package, home = os.path.dirname(nodelaunch.__file__), os.path.expanduser("~")
    return Site(os.getcwd(), sys.executable, package, folder, home)


def complete(spec: SubmitSpec, environ: Mapping[str, str]) -> tuple[SubmitSpec, list[Role]]:
    """With what its job file and the defaults add, and that file's roles."""
    roles: list[Role] = []
    if spec.is_job_file:
        path = spec.words[0]
        if spec.words[1:]:
            problem = "a job file takes no arguments"
            raise LaunchError(f"{problem}; put {quoted(spec.words[1])} before it")
        flags, roles = parse_job_file(read_typed_file(path, "job file"), path)
        flags = {name: texts for name, texts in flags.items() if name not in spec.turned_off}
        origins = dict.fromkeys(flags.keys() - spec.given.keys(), path)
        for name, texts in spec.given.items():  # the command line wins
            flags[name] = [*flags.get(name, ()), *texts]
        spec = spec.with_flags(flags, origins)
    # The agents will read the PET_ variables for themselves.
    spec = apply_defaults(spec, environ, reads_torchrun=False)
    spec.check()
    if not roles:
        if spec.only:
            raise LaunchError("--only picks a role of a job file, such as job.toml; drop it")
        return spec, []
    if unfit := [flag for flag in NOT_OF_ROLES if flag in spec.given]:
        raise LaunchError(f"--{unfit[0]} does not apply to the commands of roles; drop it")
    if spec.only:
        names, roles = [role.name for role in roles], [r for r in roles if r.name == spec.only]
        if not roles:
            raise LaunchError(
                f"--only: expected one of {', '.join(names)}, got {quoted(spec.only)}"
            )
    return spec, place(roles, spec.nodes, spec.gpus)
