"""A folder in Hugging Face's layout, for timm and transformers: weights, a config and a card.

No model of theirs has a head that reads several blocks, or one after CLIP's projection. Such a map
comes with a `hubconf.py`, and without it timm refuses the weights.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.errors import printable
from cssl_jax.export import state_dict
from cssl_jax.features.encoder import Encoder
from cssl_jax.models import Backbone, hub
from cssl_jax.report import captions, escaping
from cssl_jax.runs.run import Run, Selection, when
from cssl_jax.system import formats

SUFFIXES = ()


def files(run: Run, chosen: Selection, folder: Path) -> tuple[dict[Path, bytes], str]:
    encoder, backbone = chosen.encoder, chosen.encoder.model.modules["encoder"]
    config = backbone.timm_config() | _config(encoder, backbone)
    contents = {
        "config.json": f"{json.dumps(config, indent=2)}\n".encode(),
        "model.safetensors": state_dict.serialised(run, encoder, backbone.token_scale),
        "README.md": _card(run, chosen),
    }
    call = f"timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)"
    if state_dict.is_wrapped(encoder):
        names = {"encoder": encoder, "backbone": backbone}
        contents["hubconf.py"] = escaping.render("hubconf.py.jinja", "cssl_jax.export", **names)
        call = f"torch.hub.load({str(folder)!r}, 'encoder', source='local')"
    text = printable(f"Wrote {', '.join(contents)} to {folder}. To load it: {call}")
    return {folder / name: content for name, content in contents.items()}, text


def _config(encoder: Encoder, backbone: Backbone) -> dict[str, Any]:
    resize, crop, mean, std, interpolation = dataclasses.astuple(Preprocessing.of(encoder.data))
    resize = int(np.min(resize))
    classes = backbone.projection or (encoder.feature_dim if encoder.linear_map else 0)
    # timm resizes to the floor of crop / crop_pct, which rounding could put one too low.
    fraction = crop / resize if crop / (crop / resize) >= resize else crop / (resize + 1e-6)
    pretrained = {
        "input_size": [3, crop, crop],
        "interpolation": interpolation,
        "mean": mean,
        "std": std,
        "crop_pct": fraction,
        "crop_mode": "squash" if encoder.data.fit == "stretch" else "center",
        "num_classes": classes,
        "fixed_input_size": hasattr(backbone, "image_size"),
        "classifier": backbone.last_layer,
    }
    return {
        "num_classes": classes,
        "num_features": backbone.widths[-1],
        "pretrained_cfg": pretrained,
        "cssl_jax": {"format_version": formats.VERSION, "fingerprint": encoder.fingerprint},
    }


def _card(run: Run, chosen: Selection) -> bytes:
    """It may be published, so of a path it gives only the last name."""
    record, given = run.pretrained_record(), run.plan.encoder.init_from
    revision, licence = record and record["revision"], hub.license_of(record or {})
    source = given.partition("@")[0] if revision else PurePath(given).name
    header = {"library_name": "timm", "pipeline_tag": "image-feature-extraction"}
    header |= {"base_model": source if revision else ""} | licence
    return escaping.render(
        "model_card.md",
        "cssl_jax.export",
        header={key: json.dumps(value) for key, value in header.items() if value},
        plan=run.plan,
        when=when(chosen.encoder.task),
        source=source,
        revision=revision,
        licence=licence.get("license_name", licence.get("license")),
        encoder=chosen.encoder,
        record=chosen.encoder.record(),
        backbone=chosen.encoder.model.modules["encoder"],
        is_wrapped=state_dict.is_wrapped(chosen.encoder),
        scores=[] if chosen.is_rejected else [*_scores(run, chosen.encoder.task)],
    )


def _scores(run: Run, after: int | None) -> Iterator[tuple[str, str, str, str]]:
    """The images, the probe, and the accuracies of the baseline and of the exported encoder."""
    row = run.encoder_tasks.index(after)
    for name, entry in run.results().evaluations.items():
        lines, settings = [entry["untrained"], *entry["accuracy"]], entry["settings"]
        if row >= len(lines) or settings["method"] in ("attention", "head"):
            continue
        probe = captions.probe(settings) if captions.is_plain(name) else name
        for title, start, own in zip(
            captions.scored(run, entry), lines[0], lines[row], strict=True
        ):
            if own is not None:
                title = PurePath(title).name if title.startswith(("/", "gs://")) else title
                baseline = "" if start is None else f"{start:.1f}"
                yield f"{title} ({settings['split']})", probe, baseline, f"{own:.1f}"
