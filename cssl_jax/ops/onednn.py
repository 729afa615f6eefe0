"""oneDNN, the library behind PyTorch's convolutions on a CPU, which XLA calls only on request.

XLA marks that as experimental. It takes whatever is added to a convolution for a bias along the
channels, if the length fits, and so gives wrong sums. `cpu.py` keeps our convolutions apart from
their neighbours. Code that is not ours must not be compiled with these options.
"""

import platform
from typing import Any

import jax

_TESTED = "0.12."


def compiler_options(products: bool = False) -> dict[str, Any] | None:
    """For convolutions, and for matrix `products` too, which pays only if they are large."""
    machine = jax.default_backend(), platform.system(), platform.machine()
    if machine != ("cpu", "Linux", "x86_64") or not jax.__version__.startswith(_TESTED):
        return None
    left = ["REDUCE"] if products else ["REDUCE", "INDIVIDUAL_DOT"]  # To XLA's usual library.
    return {
        "xla_cpu_experimental_onednn_custom_call": True,
        "xla_cpu_experimental_ynn_fusion_type": ",".join(f"LIBRARY_FUSION_TYPE_{x}" for x in left),
        "xla_disable_hlo_passes": "onednn-ops-rewriter",  # Its softmax has been wrong too.
    }
