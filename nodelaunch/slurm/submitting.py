"""Writes a job's folder, and hands its script to sbatch."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from itertools import takewhile

import nodelaunch
from nodelaunch.errors import LAUNCH_FAILED, NOT_FOUND, LaunchError, quoted
from nodelaunch.host.programs import check_script, which
from nodelaunch.node.state import remove_folder
from nodelaunch.plan.roles import Role, place, read_job
from nodelaunch.plan.submitspec import SubmitSpec
from nodelaunch.remote.inputs import read_typed_file
from nodelaunch.remote.records import Record, make_folders, name_job_folder
from nodelaunch.slurm.script import job_name, render
from nodelaunch.slurm.steps import Site

# What a surrounding job or rank has set, less the site's own configuration.
_OF_THE_PARENT = (
    r"(?!SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS)$)(SLURM|SLURMD|SRUN|PMI|PMIX|TORCHELASTIC|ROLE|GROUP"
    r"|CROSS|OMPI_COMM_WORLD)_\w+|(LOCAL_)?(RANK|WORLD_SIZE|SIZE)|MASTER_(ADDR|PORT)"
    r"|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|NODELAUNCH_(DEVICES|RANK_STATE|RESULT_FOLDER|WARNING)"
)


def script_for(spec: SubmitSpec) -> str:
    spec, roles = _with_job_file(spec)
    return render(spec, _site(spec), roles, has_folder=False)


def submit_job(spec: SubmitSpec, environ: Mapping[str, str]) -> Record:
    spec, roles = _with_job_file(spec)
    if spec.runs_python and not (roles or spec.module or spec.container or spec.setup):
        check_script(spec.words[0], environ)  # now, and not after hours in the queue
    if not which("sbatch", environ):
        raise LaunchError(
            "Slurm's sbatch is not on PATH; submit from a login node, or use --script_only",
            NOT_FOUND,
        )
    site = _site(spec)
    script = render(spec, site, roles)
    make_folders(site.folder, environ)
    with open(f"{site.folder}/job.sbatch", "wb") as file:
        file.write(os.fsencode(script))
    if "SLURM_JOB_ID" in environ:
        environ = {n: v for n, v in environ.items() if not re.fullmatch(_OF_THE_PARENT, n)}
    else:
        environ = {n: v for n, v in environ.items() if not n.startswith("SLURM_CPU")}
    # On the command line too, or a site's SBATCH_PARTITION and the like would win over them.
    header = takewhile(lambda line: line.startswith("#SBATCH "), script.split("\n")[1:])
    options = [shlex.split(line)[1] for line in header]
    command = ["sbatch", "--parsable", *options, f"{site.folder}/job.sbatch"]
    done = subprocess.run(command, env=environ, capture_output=True, text=True, errors="replace")
    found = re.search(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", done.stdout)
    found = found or re.match(r"(\d+)", done.stdout)
    if done.returncode or not found:
        if done.returncode:
            remove_folder(site.folder)
        said = " / ".join((done.stderr or done.stdout).strip().splitlines())
        raise LaunchError(f"sbatch gave no job id: {said}", LAUNCH_FAILED)
    record = Record("slurm", found[1], job_name(spec), site.folder, time.time(), spec.array or ())
    try:
        record.save(environ)
    except OSError as error:
        problem = (
            f"job {record.id} is submitted, but its record cannot be written ({error.strerror})"
        )
        raise LaunchError(f"{problem}; watch it with squeue", LAUNCH_FAILED) from None
    return record


def _site(spec: SubmitSpec) -> Site:
    folder = name_job_folder(spec.job_dir, job_name(spec))
    if "\\" in folder or not folder.isprintable():
        raise LaunchError(f"Slurm cannot log to {quoted(folder, 300)}; name another --job_dir")
    return Site(os.getcwd(), sys.executable, os.path.dirname(nodelaunch.__file__), folder)


def _with_job_file(spec: SubmitSpec) -> tuple[SubmitSpec, list[Role]]:
    spec.check()
    path = spec.words[0]
    if not path.endswith(".toml"):
        if spec.only:
            raise LaunchError("--only picks a role of a job file, such as job.toml; drop it")
        return spec, []
    if spec.words[1:]:
        raise LaunchError(f"a job file takes no arguments; put {quoted(spec.words[1])} before it")
    flags, roles = read_job(_parse_toml(read_typed_file(path, "job file"), path), path)
    for name, texts in spec.given.items():  # the command line wins
        flags[name] = [*flags.get(name, ()), *texts]
    spec = SubmitSpec(flags, spec.words)
    spec.check()
    if unfit := [flag for flag in ("preload", "module", "no_python", "nnodes") if flag in flags]:
        raise LaunchError(f"--{unfit[0]} does not apply to the commands of roles; drop it")
    if spec.only:
        names, roles = [role.name for role in roles], [r for r in roles if r.name == spec.only]
        if not roles:
            raise LaunchError(
                f"--only: expected one of {', '.join(names)}, got {quoted(spec.only)}"
            )
    return spec, place(roles, spec.nodes, spec.gpus)


def _parse_toml(text: str, path: str) -> dict[str, object]:
    try:
        toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")
    except ImportError:
        raise LaunchError("on Python 3.10, job files need: pip install tomli") from None
    try:
        document: dict[str, object] = toml.loads(text)
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"{path}: {error}; expected TOML, with text in quotes") from None
    return document
