"""A run's directory: its config, tasks, encoders and results, and resuming it."""
