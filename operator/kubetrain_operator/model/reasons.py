"""The operator's own words for `status.reason`. The agent's are in `kubetrain.api.heartbeat`.

The scheduler's and the kubelet's, such as Unschedulable, are passed on as they are.
"""

# Nothing is wrong.
STARTING = "Starting"
QUEUED = "Queued"
RESIZING = "Resizing"
SUSPENDING = "Suspending"

# The job is held up.
FAILED_CREATE = "FailedCreate"
INIT_CONTAINER_FAILED = "InitContainerFailed"
START_ERROR = "StartError"
DEACTIVATED = "Deactivated"
INTERRUPTED = "Interrupted"
NODE_NOT_READY = "NodeNotReady"

# The job restarts.
EVICTED = "Evicted"
PREEMPTED = "Preempted"
NODE_LOST = "NodeLost"
POD_DELETED = "PodDeleted"
UNKNOWN = "Unknown"  # A restart in place that had left the agents' ledger before the operator looked.

# The job has run out of time.
STARTUP_TIMEOUT = "StartupTimeout"
DEADLINE_EXCEEDED = "DeadlineExceeded"
