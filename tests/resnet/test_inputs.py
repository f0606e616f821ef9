"""Weights and data as users have them."""

import re

import numpy as np
import pytest
import skimage.data
import tifffile
from PIL import Image

import opspec
from opspec.files import InputError
from opspec_conformance.formats.tensorfile import write_tensors
from opspec_conformance.resnet.data import read_dataset
from opspec_conformance.resnet.images import load_image
from opspec_conformance.resnet.run import Request, prepare
from opspec_conformance.resnet.training import Trainer
from support.resnet import TINY, WEIGHTS, run_tiny

pytestmark = pytest.mark.slow

IMAGENET_CATS = {281, 282, 285}  # tabby, tiger cat, Egyptian cat
IMAGENET_ESPRESSO = 967


def test_pretrained_resnet18_recognises_photographs_alike_on_every_backend(tmp_path):
    for name, pixels in (("cat", skimage.data.chelsea()), ("coffee", skimage.data.coffee())):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "photo.png")
    request = Request({"batch": 2, "size": 224}, weights="timm/resnet18.a1_in1k", data=tmp_path)
    experiment = prepare(request)
    assert (experiment.settings.depth, experiment.settings.classes) == (18, 1000)
    batch, ranked = experiment.batch(1), {}
    frameworks = ["torch", "paddle", "jax"]
    for name in ["numpy", "native", *frameworks, *(f"{name}-native" for name in frameworks)]:
        trainer = Trainer(opspec.load(name), experiment.network, experiment.settings, None)
        logits = trainer.evaluate(experiment.state, batch).results["fc", "y"]
        ranked[name] = np.argsort(-logits[np.argsort(batch.labels)])[:, :5].tolist()
    assert ranked == dict.fromkeys(ranked, ranked["numpy"])
    cat, coffee = ranked["numpy"]
    assert set(cat[:3]) == IMAGENET_CATS
    assert coffee[0] == IMAGENET_ESPRESSO


def test_a_checkpoint_loads_with_a_wrappers_prefix_counters_and_half_precision(tmp_path):
    saved = {f"module.{name}": value.astype("float16") for name, value in WEIGHTS.items()}
    write_tensors(tmp_path / "w", saved | {"module.bn1.num_batches_tracked": np.array(7)}, {})
    experiment = prepare(Request({"width": 4}, weights=str(tmp_path / "w")))
    assert (experiment.settings.depth, experiment.settings.classes) == (18, 10)
    assert np.array_equal(experiment.state.parameters["fc.bias"], saved["module.fc.bias"])


def test_every_weight_that_does_not_fit_is_listed(tmp_path):
    saved = {name: value for name, value in WEIGHTS.items() if name != "bn1.bias"}
    saved |= {"head.scale": np.ones(1), "fc.weight": WEIGHTS["fc.weight"].T.copy()}
    write_tensors(tmp_path / "w", saved | {"bn1.weight": np.full(4, np.nan)}, {})
    listed = (
        "missing: bn1.bias; extra: head.scale; misshapen: fc.weight is [32, 10], not [10, 32]; "
        "not finite: bn1.weight"
    )
    with pytest.raises(InputError, match=re.escape(listed)):
        prepare(Request(TINY, weights=str(tmp_path / "w")))


def test_a_mistyped_file_is_not_looked_up_on_the_hub():
    with pytest.raises(InputError, match="no such weights file"):
        prepare(Request(weights="runs/best.safetensors"))


def test_an_untidy_folder_trains(tmp_path):
    photo = Image.fromarray(skimage.data.chelsea())
    images = {
        "cat/a.JPG": photo,
        "cat/more/grey.png": photo.convert("L").resize((9, 70)),
        "cat/cmyk.jpeg": photo.convert("CMYK"),
        "dög & co/rgba.PNG": photo.convert("RGBA"),
        "dög & co/palette.gif": photo.convert("P").resize((1, 1)),
    }
    strays = ["notes.txt", "cat/Thumbs.db", "cat/._a.JPG", ".cache/b.png"]
    for name in (*images, *strays):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("not an image")
    for name, image in images.items():
        image.save(tmp_path / name)
    dataset = read_dataset(tmp_path)
    assert dataset.labels.tolist() == [0, 0, 0, 1, 1]
    assert sorted(dataset.skipped) == sorted(strays)
    assert run_tiny("numpy", data=tmp_path).status == "pass"

    (tmp_path / "cat/a.JPG").write_bytes((tmp_path / "cat/a.JPG").read_bytes()[:900])
    with pytest.raises(InputError, match=r"a\.JPG"):
        run_tiny("numpy", data=tmp_path)


def test_bit_depth_and_orientation_do_not_change_an_image(tmp_path):
    grey = skimage.data.camera()[:64, :64]
    Image.fromarray(grey).save(tmp_path / "plain.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(grey[::-1, ::-1]).save(tmp_path / "turned.png", exif=exif)
    plain = load_image(tmp_path / "plain.png", 16)
    for name in ("deep.png", "turned.png"):
        np.testing.assert_allclose(load_image(tmp_path / name, 16), plain, atol=1e-5)


GREY = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (np.float32(GREY / 255), {}),
        (np.float32(GREY / 255), {"byteorder": ">"}),
        (np.float32(1 - GREY / 255), {"photometric": "miniswhite"}),
        (np.float32(GREY), {}),
        (np.uint16(GREY * 257), {"byteorder": ">"}),
        (np.uint16(np.dstack([GREY * 257] * 3)), {}),
        (np.int32(GREY * 257), {}),
        (np.int32(GREY / 255 * (2**31 - 1)), {}),
        (np.uint32(GREY * 0x01010101), {}),
    ],
)
def test_a_deep_tiff_loads_like_its_8_bit_form(tmp_path, pixels, options):
    Image.fromarray(np.uint8(GREY)).save(tmp_path / "plain.png")
    tifffile.imwrite(tmp_path / "deep.tif", pixels, **options)
    loaded = [load_image(tmp_path / name, 8) for name in ("deep.tif", "plain.png")]
    np.testing.assert_allclose(*loaded, atol=1e-5)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.float32(GREY / 10), "floats from 0 to 25.5"),
        (np.float32(GREY / 255 * 2 - 1), "floats from -1 to 1"),
        (np.float32(GREY * np.nan), "NaN"),
        (np.int16(GREY - 100), "signed 16-bit integers from -100 to 155"),
        (np.int32(GREY), "32-bit integers from 0 to 255"),
        (np.float32(np.dstack([GREY / 255] * 3)), "32-bit colour"),
    ],
)
def test_a_tiff_with_no_clear_white_is_refused(tmp_path, pixels, message):
    tifffile.imwrite(tmp_path / "deep.tif", pixels, photometric="rgb" if pixels.ndim == 3 else None)
    with pytest.raises(InputError, match=message):
        load_image(tmp_path / "deep.tif", 8)


def with_images(root, folders):
    for folder in folders.split():
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(GREY)).save(root / folder / "1.png")
    return root


@pytest.mark.parametrize(
    ("folders", "split", "classes"),
    [
        ("train/a train/b train/c val/a", "train", 3),
        ("Train/a Train/b Train/c Validation/a TEST samples", "Train", 3),
        ("seg_train/a seg_train/b seg_train/c seg_test/a", "seg_train", 3),
        ("train/a train/b .cache/c", "train", 2),
        ("val/a val/b", "val", 2),
        ("bus train/steam train/diesel truck", None, 3),
        ("bullet_train test_tube", None, 2),
    ],
)
def test_splits_are_not_classes(tmp_path, folders, split, classes):
    dataset = read_dataset(with_images(tmp_path, folders))
    assert (dataset.split and dataset.split.name, dataset.classes) == (split, classes)


@pytest.mark.parametrize("folders", ["train val", "val/a test/a"])
def test_splits_with_nothing_to_train_on_are_refused(tmp_path, folders):
    with pytest.raises(InputError, match="holds the splits"):
        read_dataset(with_images(tmp_path, folders))


def test_the_report_names_the_split(tmp_path):
    report = run_tiny("numpy", data=with_images(tmp_path, "train/a train/b valid/a"))
    assert report.notes == [f"the data is in splits, so only {tmp_path / 'train'} was used"]


def test_an_npz_is_read_with_channels_first_or_last(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    np.savez(tmp_path / "last.npz", images=pixels, labels=[0, 2, 1])
    np.savez(tmp_path / "first.npz", x=pixels.transpose(0, 3, 1, 2), y=[[0], [2], [1]])
    last, first = (read_dataset(tmp_path / name) for name in ("last.npz", "first.npz"))
    assert last.classes == first.classes == 3
    assert np.array_equal(last.load(1, 8), first.load(1, 8))
    np.testing.assert_allclose(
        last.load(1, 8)[0] * 0.229 + 0.485, pixels[1, ..., 0] / 255, atol=1e-6
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": np.zeros((2, 8, 8))}, '"images" and "labels"'),
        ({"images": np.zeros((2, 8, 8)), "labels": [0]}, "2 images need as many labels"),
        ({"images": np.zeros((2, 8, 8)), "labels": [0, -1]}, "whole numbers"),
        ({"images": np.zeros((2, 8, 8)), "labels": ["a", "b"]}, "whole numbers"),
        ({"images": np.zeros((2, 8, 8)), "labels": [0, 10]}, "11 classes, the model 10"),
        ({"images": np.full((1, 8, 8), np.nan), "labels": [0]}, "NaN"),
        ({"images": np.zeros((0, 8, 8)), "labels": []}, "not empty"),
        ({"images": np.array([{}]), "labels": [0]}, "pickle"),
    ],
)
def test_a_bad_npz_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        prepare(Request(TINY, data=tmp_path / "data.npz"))
