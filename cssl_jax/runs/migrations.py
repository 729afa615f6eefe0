"""What earlier releases stored, as today's format has it. No other code knows of old formats.

A reader gets a `View`, which changes nothing on the disk. A writer first calls `migrate`. Each of
its steps can be repeated and `config.json` comes last, so the next writer finishes one that was
killed.
"""

import contextlib
import dataclasses
import json
import logging
import os
import struct
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cssl_jax.errors import UserError, printable
from cssl_jax.system import formats, hosts, paths, storage
from cssl_jax.system.storage import SharedFolder

if TYPE_CHECKING:
    from cssl_jax.features.encoder import Encoder
    from cssl_jax.features.index import FeatureFile

log = logging.getLogger(__name__)

_TRIED = 8  # Images, to test a file of features that has no fingerprint.


@dataclasses.dataclass(frozen=True)
class View(SharedFolder):
    """A folder of an old format, with the files that `migrate` would write."""

    new: dict[str, bytes]

    def has(self, name: str) -> bool:
        return name in self.new or super().has(name)

    def read(self, name: str) -> bytes:
        return self.new.get(name) or super().read(name)


def view(files: SharedFolder) -> SharedFolder:
    record, version = files.read_json(formats.CONFIG), _version(files)
    if version == formats.VERSION:
        return files
    new = _from_format_1(files, record) if version == 1 else {}
    config, kept = record["config"], ["train.whiten_from", "scenario.grows", "data.cropping"]
    config["train"]["whiten_from"] = "last_block"
    config["data"].update(cropping="own", interpolation="bicubic")
    kept += ["strategy.weight"] if config["strategy"]["name"] == "glad" else []
    is_adapting = config["train"].get("protect_start") and config["scenario"]["kind"] != "stream"
    if is_adapting:  # `adapt` has other defaults now.
        kept += ["objective.temperature"]
        kept += ["not anchor"] if config["strategy"]["name"] == "finetune" else []
    record["kept"] = [*record.get("kept", ()), *kept]
    new[formats.CONFIG] = storage.to_json({"own_methods": {}, **record})
    return View(files.path, new)


def _version(files: SharedFolder) -> int:
    return json.loads(files.read(formats.CONFIG))["format_version"]


def _from_format_1(files: SharedFolder, record: dict[str, Any]) -> dict[str, bytes]:
    """Changes `record`, and returns the other files that are new."""
    new, config, origin = {}, record["config"], ""
    if not files.has(formats.METRICS) and (rows := [*_logged_for_tensorboard(files)]):
        new[formats.METRICS] = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    if files.has(formats.TASKS):
        tasks = files.read_json(formats.TASKS)
        new[formats.TASKS] = storage.to_json(tasks | {"stages": _stages(config, tasks["tasks"])})
        origin = tasks["origin"]
    with contextlib.suppress(UserError, OSError):  # Scores can be computed again.
        if results := _with_intervals(files.read_json(formats.RESULTS)):
            new[formats.RESULTS] = storage.to_json(results)
    record["kept"] = [*_as_read(config["data"], origin), "data.fit"]  # `adapt` has another now.
    config["data"]["groups_copies"] = False
    config["train"]["precision"] = _precision(config["train"].get("precision", "float32"), files)
    return new


def migrate(files: SharedFolder) -> None:
    """Brings a locked folder to today's format, if it has an old run that can be written."""
    old = view(files) if files.has(formats.CONFIG) else None
    if not isinstance(old, View):
        return
    if not hosts.from_first(lambda: paths.is_remote(old.path) or os.access(old.path, os.W_OK)):
        return
    files.remove(f"{formats.CHECKPOINTS}/.partial")  # What a killed save left.
    record = old.read_json(formats.CONFIG)
    is_fit = record["config"]["objective"]["name"] == "whiten"
    if is_fit and "objective" not in record["own_methods"]:
        _move_sums_out_of_checkpoints(old)
    for name, content in old.new.items():
        files.write(name, content)


def _stages(config: dict[str, Any], tasks: list[dict[str, Any]]) -> list[list[int]]:
    if not config["train"]["epochs"]:
        return []
    trained = [i for i, task in enumerate(tasks) if not task["held_out"]]
    return [trained] if config["strategy"]["name"] == "joint" else [[i] for i in trained]


def _with_intervals(results: dict[str, Any]) -> dict[str, Any] | None:
    """Format 1 has only the margin of each gain. None if there are no gains."""

    def line(gains: list, margins: list) -> list:
        pairs = zip(gains, margins, strict=True)
        return [None if gain is None else [gain - margin, gain + margin] for gain, margin in pairs]

    tables = [entry["also"] for entry in results["evaluations"].values() if "gain" in entry["also"]]
    for also in tables:
        gain, margin = also["gain"], also["gain_margin"]
        trained = [*map(line, gain["trained"], margin["trained"])]
        also["gain_interval"] = {"untrained": gain["untrained"], "trained": trained}
    return results if tables else None


def _as_read(data: dict[str, Any], origin: str) -> list[str]:
    """Sets the keys that turn later rules for reading data off, and returns their names."""
    keys = {}
    if data.pop("reading", 1) == 1:
        layout = "domain_lists" if origin.startswith("the list files") else "folders"
        keys = {"layout": layout, "companions": "keep", "dates": "none"}
        keys |= {"labels": "folders"} if origin.startswith("the class folders") else {}
    if origin.startswith("the unlabelled images"):  # Today they might get labels.
        keys |= {"layout": "folders", "labels": "none"}
    data.update(keys)
    return [f"data.{key}" for key in keys]


def _precision(stored: str, files: SharedFolder) -> str:
    """What `auto` came to on the devices that the run last trained on."""
    if stored != "auto":
        return stored
    with contextlib.suppress(UserError, OSError, IndexError):
        if files.read_json(formats.PROVENANCE)["entries"][-1]["devices"]["kind"] != "cpu":
            return "bfloat16"
    return "float32"


def _logged_for_tensorboard(files: SharedFolder) -> Iterator[dict[str, Any]]:
    """Some runs have their curves only there. A record is a length, an event and checksums."""
    for name in (name for name in files.names(formats.TENSORBOARD) if ".tfevents." in name):
        from google.protobuf.message import DecodeError
        from tensorboardX.proto.event_pb2 import Event

        content, end = files.read(f"{formats.TENSORBOARD}/{name}"), 0
        with contextlib.suppress(struct.error, DecodeError):  # The end, perhaps cut off.
            while size := struct.unpack_from("<Q", content, end)[0]:
                event = Event.FromString(struct.unpack_from(f"12x{size}s4x", content, end)[0])
                end += size + 16
                if values := {each.tag: each.simple_value for each in event.summary.value}:
                    yield {"step": event.step, **values}


def _move_sums_out_of_checkpoints(files: View) -> None:
    """Format 1 kept whitening's sums as an objective's state. A task under way is fitted again."""
    if not files.names(formats.CHECKPOINTS):
        return
    from cssl_jax.models import state_dicts  # These need JAX, which a reader does without.
    from cssl_jax.training.checkpoints import Checkpoints
    from cssl_jax.training.positions import CheckpointSettings

    stages = files.read_json(formats.TASKS)["stages"]
    history = files.read_json(formats.HISTORY) if files.has(formats.HISTORY) else {}
    rejected = {int(i) for i, each in history.get("verdicts", {}).items() if not each["fraction"]}
    with Checkpoints(files.path / formats.CHECKPOINTS, CheckpointSettings()) as checkpoints:
        before = len(stages)
        while at := checkpoints.latest(ended_before=before):
            arrays, before = checkpoints.read(at), at.task
            names = "x.mean", "x.squares", "d.mean", "d.squares"
            sums = {name: np.array(arrays[f"objective.{name}"], np.float64) for name in names}
            sums["count"] = np.array(arrays["objective.count"], np.int64)
            sums[formats.CHECKSUM] = np.array(formats.checksum(sums))
            for stage in [i for i in range(at.task + 1) if i not in rejected][-1:]:
                name = f"{formats.TRANSFORMS}/{formats.weights_name(stages[stage][-1])}"
                files.write(name, state_dicts.to_bytes(sums))
    files.move(formats.CHECKPOINTS, f"{formats.SET_ASIDE}/format-1-checkpoints")


def with_fingerprint(file: "FeatureFile", candidates: Iterable["Encoder"]) -> "FeatureFile":
    """A file of features that has none is tested on its first images, where they are found."""
    if "fingerprint" in file.record:
        return file
    names, stored = (next(file.blocks(name))[:_TRIED] for name in ("paths", "features"))
    found = [i for i, name in enumerate(names) if os.path.isfile(name)]  # noqa: PTH113
    for encoder in candidates:
        record = json.loads(json.dumps(encoder.record()))
        if record["preprocessing"] != file.record.get("preprocessing"):
            continue
        if found:
            errors = abs(encoder(names[found].tolist()) - stored[found]).max(axis=1)
            is_source = errors.min() < 1e-3 * abs(stored).max()
        else:
            is_source = encoder.task == file.record.get("task")
        if is_source:
            known = {"fingerprint": encoder.fingerprint, "is_presumed": not found}
            return dataclasses.replace(file, record=file.record | known)
    raise UserError(
        f"{printable(file.path)} has no fingerprint, and no encoder of this run gives its first "
        "images their stored rows. It was not made by this run, or those images have changed.\n"
        "Give the run that made it, or embed the images again."
    )
