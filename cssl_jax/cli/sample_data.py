"""`cssl-jax sample-data`: some of the bundled digits as files, to try the other commands on."""

import io

from PIL import Image

from cssl_jax.data.layouts import public
from cssl_jax.errors import UserError, printable
from cssl_jax.system import paths, storage

_UNLABELLED, _LABELLED = 100, 30  # Of each digit.


def sample_data(out: str) -> str:
    folder = paths.locate(out)
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{printable(folder)} is not empty. Name a new folder.")
    images, labels = public.digit_arrays()
    for digit in range(10):
        for i, image in enumerate(images[labels == digit][: _UNLABELLED + _LABELLED]):
            Image.fromarray(image).save(content := io.BytesIO(), "PNG")
            inner = "photos" if i < _UNLABELLED else f"labelled/{digit}"
            storage.write_bytes(folder / inner / f"{digit}-{i:03}.png", content.getvalue())
    return (
        f"Wrote {10 * _UNLABELLED:,} handwritten digits to {printable(folder / 'photos')}, and "
        f"{10 * _LABELLED} others, in a folder for each class, to {printable(folder / 'labelled')}."
        "\nThey are from MNIST, by LeCun, Cortes and Burges, under CC BY-SA 3.0."
    )
