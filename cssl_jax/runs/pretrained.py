"""Pretrained models that involve a run: another run's encoder, or a stopped run's own download."""

import functools
from pathlib import Path

from cssl_jax.config import schema
from cssl_jax.config.schema import Config
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError
from cssl_jax.models import hub, pretrained, state_dicts
from cssl_jax.models.pretrained import Pretrained
from cssl_jax.models.registry import EncoderSettings
from cssl_jax.runs.run import Run
from cssl_jax.system import formats, hosts, paths


def load(config: Config, stopped: Run | None = None) -> Pretrained:
    """The model of `encoder.init_from`. The first host reads it, so that all have the same.

    A run that `stopped` before its first checkpoint has stored what it downloaded.
    """
    encoder, data = config.encoder, config.data
    if stopped and stopped.has_encoder(None):
        record = stopped.pretrained_record()
        asked = pretrained.request_digest(encoder, data)
        if record and record["revision"] and record.get("asked") == asked:
            content = stopped.files.read(f"{formats.ENCODERS}/{formats.weights_name(None)}")
            data = pretrained.filled_in(data, stopped.plan.data)
            return _restore(stopped.plan.encoder, data, record, content)
    first = functools.cache(lambda: pretrained.load(encoder, data, _read))
    if not hosts.are_several():
        return first()
    content = hosts.from_first(
        lambda: state_dicts.to_bytes(state_dicts.to_torch(first().model) | first().linear_map)
    )
    keys, their_data = hosts.from_first(lambda: (vars(first().encoder), vars(first().data)))
    filled = pretrained.filled_in(data, schema.check(DataSettings, their_data, "data"))
    record = hosts.from_first(lambda: first().record)
    return _restore(schema.check(EncoderSettings, keys, "encoder"), filled, record, content)


def _restore(
    encoder: EncoderSettings, data: DataSettings, record: formats.StartRecord, content: bytes
) -> Pretrained:
    tensors = state_dicts.from_bytes(content, Path(encoder.init_from))
    model = state_dicts.load_backbone(encoder.build(data.image_size), tensors)
    return Pretrained(encoder, data, model, record, pretrained.linear_map(tensors))


def _read(name: str, download: bool) -> hub.Checkpoint:
    """As `hub.read`, but also a run's directory, or a file in its `encoders/` with its config."""
    path = paths.locate(name)
    if (path / formats.TASKS).exists():
        run = Run.open(path)
        if not run.is_finished():
            raise UserError(
                "That run has not finished. Finish it, or give one of the files in its encoders/."
            )
        path = path / formats.ENCODERS / formats.weights_name(run.encoder_tasks[-1])
    is_stored = path.parent.name in (formats.ENCODERS, formats.TURNED_DOWN)
    runs = [
        folder for folder in path.parents[1:4] if is_stored and (folder / formats.TASKS).exists()
    ]
    own = hub.read(str(path) if runs else name, download)
    if not runs:
        return own
    run = Run.open(runs[-1] if formats.SET_ASIDE in path.parts else runs[0])
    keys, steps = vars(run.plan.encoder.with_sizes()), Preprocessing.of(run.plan.data).as_stored()
    own = own._replace(license=hub.license_of(run.pretrained_record() or {}))
    return own._replace(tensors=run.with_weights(own.tensors), config=hub.own_config(keys, steps))
