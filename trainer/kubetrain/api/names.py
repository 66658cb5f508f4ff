"""The names by which Kubernetes knows a TrainingJob and its pods."""

GROUP = "kubetrain.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"

OBJECT_NAME = r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?"
"""What the name of a job, a claim, a Secret or a ConfigMap looks like."""

JOB_LABEL = f"{GROUP}/job"
REPLICA_LABEL = f"{GROUP}/replica"
READER_LABEL = f"{GROUP}/reader"
"""On a job that only reads a volume, and so takes no hardware from a profile."""
ASSIGNMENT_ANNOTATION = f"{GROUP}/assignment"
MEMBERSHIP_ANNOTATION = f"{GROUP}/membership"
TRAINER_CONTAINER = "trainer"
RUNTIME_CONTAINER = "kubetrain-runtime"
"""The init container that brings the runtime and the source. Its termination message is the git commit, if any."""
PIP_CONTAINER = "kubetrain-pip"

SOURCE_ARCHIVE = "kubetrain-source.tar.gz"
"""A key of a source ConfigMap that is unpacked, not copied."""
