"""Times cssl-jax beside a PyTorch baseline. `launch/benchmark.sh` runs it."""
