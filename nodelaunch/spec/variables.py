"""The names of the variables through which the parts of a job tell each other of it."""

from __future__ import annotations

# A batch script or a detached run sets these for its agents.
RESULT_FOLDER = "NODELAUNCH_RESULT_FOLDER"  # Where each agent leaves its result.
JOB_FOLDER = "NODELAUNCH_JOB_FOLDER"  # for the job record and, with no --log_dir, the ranks' logs
JOB_IDENTITY = "NODELAUNCH_JOB"  # the job's id, a space, and its name
# Only a batch script sets these.
WARNING_VARIABLE = "NODELAUNCH_WARNING"  # the signal that the ranks get when an agent gets SIGWINCH
WARNING_TIME = "NODELAUNCH_WARNING_LEAD"  # --warning_time, which the last snapshot's write must fit
BATCH_LIMITS = "NODELAUNCH_BATCH_LIMITS"  # when to warn and how often to requeue, as JSON
JOB_LOG = "NODELAUNCH_JOB_LOG"  # the agents write to it themselves once srun has been lost
# Under debugpy or viztracer: the tool's command for a "script" and for a "module", as JSON.
TRACER, TRACED_PROGRAM = "NODELAUNCH_TRACER", "nodelaunch_program"
# Under `nodelaunch exec`: its folder and its flags, as JSON.
EXEC = "NODELAUNCH_EXEC"
# What a launcher or a scheduler tells one rank about itself. It must not reach another job.
OF_A_RANK = (
    r"(LOCAL_|GROUP_|ROLE_|CROSS_)?(RANK|WORLD_SIZE|SIZE)|MASTER_(ADDR|PORT)|\w+_VISIBLE_DEVICES"
    r"|(SLURM|SLURMD|PMIX|TORCHELASTIC|OMPI_COMM_WORLD)_\w+"
    r"|NODELAUNCH_(DEVICES|RANK_STATE|RESULT_FOLDER|JOB(_FOLDER|_LOG)?|WARNING(_LEAD)?"
    r"|BATCH_LIMITS|TRACER)"
)
# What may differ from one attempt to the next, for the same local rank.
OF_AN_ATTEMPT = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"),
    *("RANK", "ROLE_RANK", "GROUP_RANK", "CROSS_RANK"),
    *("WORLD_SIZE", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE", "CROSS_SIZE"),
)
CALL = "NODELAUNCH_CALL"  # from launch() to its launcher
