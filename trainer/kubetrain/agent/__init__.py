"""Process 1 of a pod: starts and watches the workers, and serves /heartbeat and /metrics. It never imports torch."""
