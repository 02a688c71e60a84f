"""What each of Slurm's job states means for us. squeue shows a state's flag in its place."""

WAITING = (
    *("PENDING", "CONFIGURING", "POWER_UP_NODE", "EXPEDITING", "RESV_DEL_HOLD", "SPECIAL_EXIT"),
    *("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "LAUNCH_FAILED", "RECONFIG_FAIL", "REVOKED"),
)
RUNNING = (
    *("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "STAGE_OUT"),
    "UPDATE_DB",
)
# Where Slurm has ended the job, and the ranks saw no more than a SIGTERM.
VERDICTS = {
    "TIMEOUT": "the job reached its time limit; raise --time, or add --requeue",
    "NODE_FAIL": "one of its nodes failed; see --spare_nodes and --failure_requeues",
    "OUT_OF_MEMORY": "a process of the job ran out of host RAM; raise --mem",
    "BOOT_FAIL": "one of its nodes did not boot; submit it again",
    "DEADLINE": "the job could not end before its deadline",
    "PREEMPTED": "another job took its nodes; see --failure_requeues",
}
# While the controller lists a preempted job, it may return to the queue.
ENDED = ("COMPLETED", "FAILED", "CANCELLED", *(VERDICTS.keys() - {"PREEMPTED"}))
