"""What runs the core's jobs: the scheduler, the executors and the lock."""
