"""The cache of compiled code mends itself."""

import os
import subprocess
import sys
import time
import zlib

import pytest

from cssl_jax.system import process

# It prints how many functions came from the cache. JAX's warning of a damaged one is an error.
CHILD = """
import pathlib, sys, warnings, jax, numpy as np
from cssl_jax.system import process
warnings.simplefilter("error", UserWarning)
events = []
jax.monitoring.register_event_listener(lambda name, **more: events.append(name))
process.keep_compiled_code(pathlib.Path(sys.argv[1]))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for n in range(1, 6):
    assert float(jax.jit(lambda x: x.sum())(np.ones(n, np.float32))) == n
print(events.count("/jax/compilation_cache/cache_hits"))
"""


def test_damaged_code_is_compiled_again_and_the_rest_is_kept(tmp_path, monkeypatch):
    def hits():
        child = subprocess.run([sys.executable, "-c", CHILD, tmp_path], capture_output=True)
        assert child.returncode == 0, child.stderr.decode()
        return int(child.stdout)

    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    assert hits() == 0
    cut, empty, zeroed, _, _ = tmp_path.glob("compiled/*/*-cache")
    os.truncate(cut, cut.stat().st_size // 2)
    os.truncate(empty, 0)
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    assert [hits(), hits()] == [2, 5]


@pytest.mark.parametrize(("used", "is_kept"), [(-100, True), (100, False), (None, False)])
def test_an_old_entry_is_unpacked_only_after_a_use(used, is_kept, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_decompressor", lambda: zlib.decompress)
    (tmp_path / "f-cache").write_bytes(b"damaged before the last look, unseen")
    checked = time.time() + 1000
    for name, seconds in (".checked", 0), ("f-atime", used):
        if seconds is not None:
            (tmp_path / name).touch()
            os.utime(tmp_path / name, (checked + seconds,) * 2)
    process._remove_damaged_code(tmp_path)
    assert (tmp_path / "f-cache").exists() == (tmp_path / "f-atime").exists() == is_kept
