"""Batches of images: seeded, from a folder with a subfolder for each class, or from an .npz."""

import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opspec.files import InputError
from opspec.spec.dtypes import Array
from opspec_conformance.resnet.images import load_image, normalised, square
from opspec_conformance.resnet.settings import Settings

MAX_NPZ_BYTES = 2 << 30
_ENDINGS = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
_NPZ_KEYS = (("images", "labels"), ("x", "y"), ("x_train", "y_train"), ("arr_0", "arr_1"))
_TRAINING = {"train", "training"}
_SPLITS = _TRAINING | {"val", "valid", "validation", "test", "testing", "dev", "eval"}


class Batch(NamedTuple):
    images: Array
    labels: Array
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """Labelled images, decoded only when a batch needs them."""

    labels: Array
    name: Callable[[int], str]
    load: Callable[[int, int], Array]  # (index, size) -> float32 (3, size, size)
    skipped: list[str] = field(default_factory=list)
    split: Path | None = None  # the folder that was read, if the user named the one above it

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1


def make_batch(dataset: Dataset | None, settings: Settings, step: int) -> Batch:
    """The batch of a step, from 1. A dataset is shuffled once and repeats when it runs out."""
    count, size = settings.batch, settings.size
    if dataset is None:
        random = np.random.default_rng([settings.seed, step])
        images = random.standard_normal((count, 3, size, size), np.float32)
        return Batch(images, random.integers(settings.classes, size=count, dtype=np.int64))
    order = np.random.default_rng(settings.seed).permutation(len(dataset.labels))
    chosen = order.take(range((step - 1) * count, step * count), mode="wrap").tolist()
    images = np.stack([dataset.load(index, size) for index in chosen])
    return Batch(images, dataset.labels[chosen], tuple(map(dataset.name, chosen)))


def read_dataset(path: Path) -> Dataset:
    if not path.exists():
        raise InputError(f"no such data folder or file: {path}")
    if not path.is_dir():
        return _read_npz(path)
    split = _split_to_read(path)
    return replace(_read_folder(split or path), split=split)


def _split_to_read(root: Path) -> Path | None:
    """None if the folders in `root` are classes, of which one may well be called "train"."""
    folders = [
        entry for entry in sorted(root.iterdir()) if _holds_images(entry) or _has_classes(entry)
    ]
    words = {folder: set(re.findall("[a-z]+", folder.name.lower())) for folder in folders}
    splits = [folder for folder in folders if words[folder] & _SPLITS]
    training = [folder for folder in splits if words[folder] & _TRAINING]
    if len(folders) == 1:
        training = splits
    elif len(splits) == len(training):
        return None
    if len(training) == 1 and _has_classes(training[0]):
        return training[0]
    if len(folders) > 1 and all(words[folder] <= _SPLITS and words[folder] for folder in folders):
        raise InputError(
            f"{root} holds the splits {', '.join(folder.name for folder in folders)}, and no one "
            "training split with a folder for each class; name the folder that holds the classes"
        )
    return None


def _has_classes(folder: Path) -> bool:
    visible = folder.is_dir() and not folder.name.startswith(".")
    return visible and any(map(_holds_images, folder.iterdir()))


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(_is_image(path, folder.parent) for path in folder.rglob("*"))


def _is_image(path: Path, root: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
    return path.suffix.lower() in _ENDINGS and not hidden and path.is_file()


def _read_folder(root: Path) -> Dataset:
    by_class: dict[str, list[Path]] = {}
    skipped = []
    for entry in sorted(root.iterdir()):
        # A class may be a link to a folder, which a search from the root would not enter.
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            if path != entry and _is_image(path, root):
                by_class.setdefault(entry.name, []).append(path)
            elif not path.is_dir():
                skipped.append(str(path.relative_to(root)))
    if not by_class:
        raise InputError(f"{root} has no images in class folders, as in {root / 'cat' / '1.jpg'}")
    files = [path for paths in by_class.values() for path in paths]
    labels = np.repeat(np.arange(len(by_class)), [len(paths) for paths in by_class.values()])
    return Dataset(
        labels.astype(np.int64),
        lambda index: str(files[index].relative_to(root)),
        lambda index, size: load_image(files[index], size),
        skipped,
    )


def _read_npz(path: Path) -> Dataset:
    images, labels = _npz_arrays(path)
    shape = images.shape
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3, 4):
        images = images.transpose(0, 3, 1, 2)[:, :3]
    if images.ndim != 4 or images.shape[1] not in (1, 3) or images.size == 0:
        raise InputError(
            f"{path}: images are (N, H, W), (N, C, H, W) or (N, H, W, C) with 1 or 3 channels, "
            f"and not empty; got {shape}"
        )
    if images.dtype != np.uint8 and images.dtype.kind != "f":
        raise InputError(f"{path}: images are uint8 or floating; got {images.dtype}")
    if images.dtype.kind == "f" and not float(np.abs(images).max()) < 3.4e38:
        raise InputError(f"{path}: the images hold NaN or a value that is infinite in float32")
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise InputError(f"{path}: {len(images)} images need as many labels; got {labels.shape}")
    if labels.dtype.kind not in "iuf" or not np.all(
        (labels >= 0) & (labels < 2**31) & (labels == np.rint(labels))
    ):
        raise InputError(f"{path}: labels are whole numbers from 0")

    def load(index: int, size: int) -> Array:
        pixels = square(images[index], size)
        return normalised(pixels / 255) if images.dtype == np.uint8 else pixels

    return Dataset(labels.ravel().astype(np.int64), lambda index: f"image {index}", load)


def _npz_arrays(path: Path) -> tuple[Array, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_NPZ_BYTES:
            raise ValueError(f"it unpacks to {size:,} bytes, past the limit of 2 GiB")
        with np.load(path, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}
            for images, labels in _NPZ_KEYS:
                if images in names and labels in names:
                    return np.asarray(file[names[images]]), np.asarray(file[names[labels]])
            raise ValueError(f'it needs arrays "images" and "labels"; got {file.files}')
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"cannot read {path} as an .npz of images: {error}") from error
