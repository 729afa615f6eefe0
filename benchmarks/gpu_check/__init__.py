"""What we could not run without a GPU. `launch/gpu-check.sh` runs it."""
