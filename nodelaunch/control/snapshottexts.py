"""What the user is told about snapshots."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from nodelaunch.control.commands import Notice
from nodelaunch.control.snapshotmessages import Choice, Copy, Offered, SnapshotStatus
from nodelaunch.spec.options import Options
from nodelaunch.spec.secrets import redact_arguments
from nodelaunch.wording import counted

NO_SNAPSHOT = (
    "no snapshot was loaded, so the script resumes only if it does so itself; with Hugging Face's "
    "or Lightning's Trainer, add --auto_snapshot"
)
NO_TRAINER_YET = (
    "--auto_snapshot has met no Trainer so far, so the script resumes only if it does so itself"
)
NO_TRAINER = (
    "nothing was saved by --auto_snapshot, as no Trainer of Hugging Face or Lightning has begun to "
    "train; for any other loop, use nodelaunch.snapshot.State"
)
STEPS_DIFFER = (
    "a snapshot is complete only once every rank has saved that step, and some rank has left it "
    "out or was too far behind; every rank must save the same steps"
)
NOT_LOADED = "the script has saved again without calling snapshot.load()"


def setback(from_step: int, to_step: int, why: str) -> str:
    if to_step < 0:
        return f"the state of step {from_step} is lost, and the job starts from step 0: {why}"
    return f"going back from step {from_step} to step {to_step}: {why}"


def keeps_failing(failures: int, newest: Copy, folder: str) -> str:
    kept = f", which stays in {folder}" if folder else ""
    return f"{failures} attempts have failed without passing step {newest.step}{kept}"


def requested(newest: Copy, folder: str) -> str:
    return f"that was asked for, and step {newest.step} stays in {folder}"


def bad_output(newest: Copy, to_step: int, folder: str) -> str:
    if to_step == newest.step:
        return "--fail_on has matched, and that is the last snapshot from before it"
    fate = f"stays in {folder}" if folder else "could not be written to disk"
    return f"--fail_on has matched; step {newest.step} may have the fault, and {fate}"


def nonfinite(step: int, rank: int, what: str) -> str:
    return (
        f"at step {step}, {what} on rank {rank} has NaN or infinite values, so the last snapshot "
        "without them is kept"
    )


def passed_over(copy: Copy, why: str) -> str:
    return f"the snapshot of step {copy.step} is passed over too: {why}"


def needs_holders(newest: Copy) -> str:
    return (
        f"the new nodes cannot read the snapshot of step {newest.step} from disk, so the job "
        "returns to the nodes that hold it"
    )


def needs_nodes(copy: Copy, nodes: int) -> str:
    return (
        f"the snapshot of step {copy.step} is sharded over {counted(copy.world, 'rank')}, so the "
        f"job starts again with {counted(nodes, 'node')}"
    )


def cannot_shrink(newest: Copy, nodes: int) -> str:
    return (
        f"the snapshot of step {newest.step} is sharded over {counted(newest.world, 'rank')}, so "
        f"the job needs {counted(nodes, 'node')}"
    )


def why_refused(choice: Choice, offers: Sequence[Offered], newest: Copy, written: Copy) -> str:
    """Why load() must raise; empty if it need not. `newest` is the job's own state, and `written`
    the newest that it knows to have reached the disk.
    """
    copy, first = choice.snapshot.copy, offers[0]
    unlisted = next((offer.problem for offer in offers if offer.problem), "")
    if unlisted and not (newest and copy):  # the newest may be among what cannot be seen
        return unlisted
    if choice.action == "other_world":
        return (
            f"the newest snapshot, of step {copy.step}, is sharded over "
            f"{counted(copy.world, 'rank')}, and the job has {first.size}; run it with as many, or "
            "start afresh with another --snapshot_dir. What is saved with snapshot.State, or with "
            "replicated=True, fits any number"
        )
    if choice.action == "refuse":
        return (
            f"the newest snapshot, of step {copy.step}, must come from another node, which needs a "
            "process group; call init_process_group() before snapshot.load()"
        )
    # An unfinished write is known to be lost. What was whole once may be mended, or lie elsewhere.
    whole = {step.copy for offer in offers for step in offer.on_disk if step.was_whole}
    was_kept = written or any(each in whole for each, _ in choice.passed_over)
    has_own_checkpoint = any(offer.newer_than > 0 for offer in offers)
    if copy or has_own_checkpoint or not (was_kept or first.source):
        return ""
    lines = [f"  step {each.step}: {why}" for each, why in choice.passed_over]
    if not lines:
        return f"--resume_from: there is no snapshot in {first.source}"
    fix = "mend or restore those files, or start afresh with another --snapshot_dir"
    return "\n".join(["no snapshot can be loaded, and none was deleted:", *lines[:8], fix])


def describe_snapshots(
    status: SnapshotStatus, has_failed: bool, command: Options | None
) -> Iterator[Notice]:
    """The last lines of a job. `command` is what the user has typed, where that is known."""
    step, folder = status.step, status.folder
    if status.skipped:
        count = counted(status.skipped, "save")
        yield Notice("warning", f"{count} did not become a snapshot: {status.why_skipped}")
    if status.problem:
        yield Notice("error", describe_unwritten(status))
    elif status.is_partial:
        yield Notice("error", f"this node's part of step {step} is on disk, in {folder}")
    elif folder and step >= 0 and (has_failed or status.is_own_folder):
        yield Notice("error" if has_failed else "info", f"step {step} is on disk, in {folder}")
    if has_failed and status.is_own_folder and folder and status.step_on_disk >= 0:
        yield Notice("error", _how_to_resume(folder, command))


def describe_unwritten(status: SnapshotStatus) -> str:
    where = f" to {status.folder}" if status.folder else ""
    older = status.step_on_disk
    left = f"the newest on disk is step {older}" if older >= 0 else "no step of this job is on disk"
    return f"step {status.step} could not be written{where} ({status.problem}); {left}"


def _how_to_resume(folder: str, command: Options | None) -> str:
    if not command:
        return f"to resume, run the same again with --resume_from {shlex.quote(folder)}"
    typed = {name: texts for name, texts in command.given.items() if name not in command.origins}
    if "env" in typed:  # no variable's value goes into a log
        typed["env"] = tuple(
            f"{text.partition('=')[0]}=<hidden>" if "=" in text else text for text in typed["env"]
        )
    *flags, _ = type(command)(typed).replace(resume_from=folder).argv()
    words = ["--", *command.words] if command.words[0].startswith("-") else command.words
    return f"to resume: {shlex.join([*command.program, *redact_arguments([*flags, *words])])}"
