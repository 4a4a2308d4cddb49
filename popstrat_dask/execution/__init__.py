"""Task execution on threads or a cluster: scheduling, checkpoints, progress and seeds."""
