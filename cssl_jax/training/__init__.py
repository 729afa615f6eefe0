"""The state and the step, one task's loop, optimisers, checkpoints and logging."""
