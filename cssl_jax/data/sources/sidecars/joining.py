"""Joins what tables and lists say of a folder's images with what the folders say."""

from collections.abc import Mapping, Sequence

from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.sources import walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.errors import UserError, printable, some

Said = Mapping[str, Sequence[Entry]]  # By file.


def joined(
    placed: Mapping[str, Entry], said: Said, settings: DataSettings, notes: list[str]
) -> list[Entry]:
    """`placed` is what the folders say."""
    listed = _merged(said)
    rename = _agreement(placed, listed, next(iter(said)), settings)
    lists_training = any(entry.split == "train" for entry in listed.values())
    has_splits = any(entry.split == "train" for entry in placed.values())
    found, unused = [], []
    for path, place in placed.items():
        entry = listed.get(path, Entry(path, split=""))
        is_for_testing, split = place.split not in ("", "train"), entry.split or place.split
        if entry.split == "train" and is_for_testing and settings.layout == "auto":
            raise _disagreement(next(iter(said)), f"{path} is listed for training", "folders")
        is_outside = lists_training or (has_splits and not split)
        if not entry.split and not is_for_testing and is_outside:
            unused.append(path)
            continue
        label = entry.label
        if rename is not None:
            label = rename.get(label, label) or place.label
        found.append(entry._replace(label=label, split=split or "train"))
    if unused:
        notes.append(f"Not used, as they are in no split ({len(unused):,}): {some(unused, 3)}.")
    trained = {entry.label for entry in found if entry.split == "train"}
    if len(trained - {""}) < 2 or settings.labels == "none":  # Then nothing can be scored.
        return [entry if entry.split == "train" else entry._replace(label="") for entry in found]
    if unknown := sorted({e.label for e in found} - trained - {"", "-1"}):
        raise UserError(
            f"By {some(said, 3)}, test images have classes that the training images lack: "
            f"{some(unknown)}.\nName them alike, or pass --config.data.layout=folders."
        )
    if any(e.task for e in found) and (lacking := [e.path for e in found if not e.task]):
        raise UserError(f"By {some(said, 3)}, {some(lacking, 3)} are in no task. Give them one.")
    return found


def layout_of(file: str) -> str:
    return "lists" if walking.suffix(file) in ("txt", "lst") else "tables"


def _merged(said: Said) -> dict[str, Entry]:
    found, source = dict[str, Entry](), dict[str, str]()
    for file, own in said.items():
        for entry in own:
            old, other = found.get(entry.path, entry), source.setdefault(entry.path, file)
            for field, ours, theirs in zip(Entry._fields, entry, old, strict=True):
                is_test = field == "split" and "train" not in (ours, theirs)
                if ours and theirs and ours != theirs and not is_test:
                    what = (
                        f"the {field} of {entry.path} is {theirs} in {other}, and {ours} in {file}"
                    )
                    if layout_of(file) != layout_of(other):
                        raise _disagreement(file, what, layout_of(other))
                    raise UserError(
                        f"Among the images, {printable(what)}. Keep one, or pass "
                        "--config.data.layout=folders to do without them."
                    )
            found[entry.path] = Entry(*(a or b for a, b in zip(old, entry, strict=True)))
    return found


def _agreement(
    placed: Mapping[str, Entry],
    listed: Mapping[str, Entry],
    file: str,
    settings: DataSettings,
) -> dict[str, str] | None:
    """The folders' names for labels that are numbers. None if the folders are no classes."""
    pairs = {(e.label, placed[p].label): p for p, e in listed.items() if e.label not in ("", "-1")}
    both = {pair: path for pair, path in pairs.items() if pair[1]}
    ours, theirs = ({pair[i] for pair in both} for i in (0, 1))
    is_renaming = len(both) == len(ours) == len(theirs)
    if is_renaming and all(a == b or a not in theirs for a, b in both):
        if all(label.isdecimal() for label in ours):
            return dict(both.keys())
        return {} if ours == theirs else None
    if len(theirs) > 1 and settings.layout == "auto" and settings.labels != "none":
        label, folder = next((label, folder) for label, folder in both if label != folder)
        path = both[label, folder]
        what = f"{path} has the label {label} in {file}, and lies in the folder {folder}"
        raise _disagreement(file, what, "folders")
    return None


def _disagreement(file: str, what: str, other: str) -> UserError:
    return UserError(
        f"The layouts {layout_of(file)} and {other} both fit, and disagree: {printable(what)}.\n"
        f"Choose with --config.data.layout={layout_of(file)} or --config.data.layout={other}."
    )
