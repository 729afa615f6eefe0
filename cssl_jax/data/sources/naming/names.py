"""What people mean by the name of a folder or a file."""

import re

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")

_SPLITS = {name: name for name in TEST_NAMES} | dict.fromkeys((*TRAIN_NAMES, "trainval"), "train")
_SPLITS |= {"eval": "val", "evaluation": "val", "dev": "val", "holdout": "test"}
_BESIDE_A_CLASS = {"valid": "invalid", "test": "control"}  # With this sibling, it is no split.
_IMAGES = {"image", "images", "img", "imgs", "jpegimages", "jpeg", "jpg", "png", "dcim", "rgb"}
_FILLERS = {"set", "sets", "data", "dataset", "split", "dir", "folder", "files", "list", "input"}
_MASKS = {"mask", "masks", "label", "labels", "seg", "segs", "segmentation", "segmentations"}
_MASKS |= {"annotation", "annotations", "gt", "groundtruth", "trimap", "trimaps", "labelids"}
_MASKS |= {"segmentationclass", "segmentationobject", "gtfine", "thumbnails", "thumbs"}
_MASKS |= {"ann", "anns", "annot", "manual"}
_DECATHLON = {"Tr": "Train", "Ts": "Test"}  # As in imagesTr.
_CAMERA = re.compile(r"[1-9]\d\d[A-Z_][A-Z0-9_]{4}")  # 100APPLE, by the DCF standard.
_PART = re.compile(
    r"(.*[_ -])?(part|batch|chunk|shard|train|images?|imgs?)[_ -]?\d+", re.IGNORECASE
)


def words(name: str) -> list[str]:
    """`Train2017`, `seg_train` and `trainSet` are two each."""
    if name[:-2] in ("images", "labels"):
        name = name[:-2] + _DECATHLON.get(name[-2:], name[-2:])
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]+", name)]


def split(name: str) -> tuple[str, tuple[str, ...]]:
    """The split that a name speaks of, if any, and its other words."""
    found = words(name)
    for i, word in enumerate(found):
        if word in _SPLITS:
            rest = (*found[:i], *found[i + 1 :])
            if word == "train" and rest[i : i + 1] == ("val",):
                rest = rest[:i] + rest[i + 1 :]
            return _SPLITS[word], rest
    return "", tuple(found)


def split_in(path: str) -> str:
    """The split that a shard's path speaks of, if any."""
    return next(filter(None, (split(part)[0] for part in reversed(path.split("/")))), "")


def splits(names: list[str]) -> dict[str, str]:
    """Those of some siblings that are splits. `bullet_train` is one only beside `bullet_test`."""
    lower = {*map(str.lower, names)}
    found = {name: split(name) for name in names if _BESIDE_A_CLASS.get(name.lower()) not in lower}
    found = {name: parts for name, parts in found.items() if parts[0]}
    if len(found) > 1 and all(own == "train" and rest for own, rest in found.values()):
        return {}  # `train1` and `train2` are parts or tasks.
    sides = {(own == "train", telling(rest)) for own, rest in found.values()}
    return {
        name: own
        for name, (own, rest) in found.items()
        if not telling(rest) or (own != "train", telling(rest)) in sides
    }


def holds_images(name: str) -> bool:
    """Whether it says only that images are inside, and so is no class."""
    found = {word for word in words(name) if not word.isdecimal()}
    return bool(found & _IMAGES) and found <= _IMAGES | _FILLERS


def is_no_class(name: str) -> bool:
    return holds_images(name) or bool(_CAMERA.fullmatch(name) or _PART.fullmatch(name))


def speaks_of_masks(name: str) -> bool:
    """As `masks`, `ground_truth` and `train_labels` do, and `with_mask` does not."""
    of_split, rest = split(name)
    joined = "".join(word for word in rest if not word.isdecimal() and word not in _FILLERS)
    # `seg_train` holds the images themselves.
    return (joined in _MASKS and not (of_split and joined == "seg")) or "groundtruth" in joined


def mentions_masks(name: str) -> bool:
    """As `lung_masks` does, and also `with_mask`."""
    return speaks_of_masks(name) or not _MASKS.isdisjoint(words(name))


def are_twins(masks: str, images: str) -> bool:
    """As `ann_dir` and `img_dir` are, which differ only in the words for those."""
    ours, theirs = {*words(masks)}, {*words(images)}
    return bool(ours & _MASKS and theirs & _IMAGES) and ours - _MASKS == theirs - _IMAGES


def pairing(stem: str) -> tuple[bool, tuple[str, ...]]:
    """Whether a file's name says that it is a mask, and the words that it shares with its image."""
    found = words(stem)
    if at := [i for i, word in enumerate(found) if word in _MASKS]:
        return True, tuple(found[: at[0]] or found[at[0] + 1 :])  # `a_mask_2` is a second of `a`.
    return False, tuple(word for word in found if word not in {*_IMAGES, "sat", "raw", "orig"})


def telling(rest: tuple[str, ...]) -> tuple[str, ...]:
    """Without numbers, and words such as `set` or `images`."""
    return tuple(w for w in rest if not w.isdecimal() and w not in _FILLERS | _IMAGES)
