"""The names by which Kubernetes knows a TrainingJob and its pods."""

GROUP = "kubetrain.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"

JOB_LABEL = f"{GROUP}/job"
REPLICA_LABEL = f"{GROUP}/replica"
ASSIGNMENT_ANNOTATION = f"{GROUP}/assignment"
MEMBERSHIP_ANNOTATION = f"{GROUP}/membership"
TRAINER_CONTAINER = "trainer"
