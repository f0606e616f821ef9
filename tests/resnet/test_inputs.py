"""Weights and data as users have them."""

import re

import numpy as np
import pytest
import skimage.data
from PIL import Image

import opspec
from opspec.files import InputError
from opspec_conformance.formats.tensorfile import write_tensors
from opspec_conformance.resnet.data import load_image, read_dataset
from opspec_conformance.resnet.run import Request, prepare
from opspec_conformance.resnet.training import Trainer
from support.resnet import TINY, WEIGHTS, run_tiny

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
