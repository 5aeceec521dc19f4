"""Lightning callbacks: metrics, checkpoints, seeding, progress and cluster-path analysis."""
