"""Times `check-data` on ten times the images, as folders and as shards, with its peak memory.

python benchmarks/reading.py [IMAGES]
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def jpeg(seed: int) -> bytes:
    """About 20 kB."""
    noise = np.random.default_rng(seed).integers(0, 256, (48, 48, 3), np.uint8)
    Image.fromarray(noise).resize((128, 128)).save(stream := io.BytesIO(), "JPEG", quality=98)
    return stream.getvalue()


def write(root: Path, count: int) -> None:
    """Each layout has the same images. One shard and one row group are the worst case."""
    images = [*map(jpeg, range(count))]
    for name in "parquet", "webdataset", "folders/0", "folders/1":
        (root / name).mkdir(parents=True)
    table = pa.table({"image": images, "label": np.arange(count) % 2})
    pq.write_table(table, root / "parquet/train.parquet")
    with tarfile.open(root / "webdataset/train-0.tar", "w") as archive:
        for i, image in enumerate(images):
            (root / f"folders/{i % 2}/{i}.jpg").write_bytes(image)
            for name, content in (f"{i}.cls", b"%d" % (i % 2)), (f"{i}.jpg", image):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def measure(path: Path) -> np.ndarray:
    """Seconds of processor time, and MB."""
    line = [sys.executable, "-m", "cssl_jax.main", "check-data", path, "--config.data.cache_gb=0"]
    process = subprocess.Popen(
        [*map(str, line)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert not status
    return np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024])


def main(count: int = 1000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        roots = [Path(folder, str(size)) for size in (10, count, 10 * count)]
        for root in roots:  # In a process of its own, whose memory the others do not inherit.
            subprocess.run([sys.executable, __file__, "write", root], check=True)
        for layout in "folders", "parquet", "webdataset":
            start, few, many = (measure(root / layout) for root in roots)
            print(
                f"{layout}: {few[0]:.1f} s and {few[1]:.0f} MB, then {many[0]:.1f} s and "
                f"{many[1]:.0f} MB. Less the start's {start[0]:.1f} s, the time grows "
                f"{(many[0] - start[0]) / (few[0] - start[0]):.1f} times."
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write(root := Path(sys.argv[2]), int(root.name))
    else:
        main(*map(int, sys.argv[1:]))
