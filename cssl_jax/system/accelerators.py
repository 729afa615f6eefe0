"""Which devices there are, and what they can do."""

import os
import shutil
import subprocess

import jax

from cssl_jax.errors import first_line


def gpus() -> list[str]:
    """Without JAX, which would take their memory."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not shutil.which("nvidia-smi"):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [each for each in visible.split(",") if each not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return [] if answer.returncode else answer.stdout.split()


def unused_gpu() -> str | None:
    """A warning, if JAX has fallen back to the CPU."""
    if jax.default_backend() != "cpu" or not gpus():
        return None
    try:
        jax.devices("cuda")
        return None  # The user has chosen the CPU.
    except RuntimeError as error:
        return (
            f"This machine has a GPU, but JAX cannot use it, so the CPU does the work. JAX says: "
            f"{first_line(error)}\nTry pip install -U 'jax[cuda12]', and unset LD_LIBRARY_PATH. "
            "JAX_PLATFORMS=cpu says that the CPU is meant."
        )


def has_bfloat16() -> bool:
    """A TPU has, and an NVIDIA GPU from Ampere on. A T4 or a V100 would only emulate it."""
    device = jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform != "cpu" and not (major.isdecimal() and int(major) < 8)
