"""Functions of arrays: losses, queues, collectives and the CPU's kernels."""
