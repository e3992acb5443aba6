"""OpenOOD's benchmarks, from local files in its layout."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from data_helpers import generate_images, read_dataset, write_images, write_openood_suite
from PIL import Image
from torchvision import transforms

from tuner.config.loader import find_study, load_study
from tuner.data.dataset import Dataset, Split
from tuner.data.sources.builtin import LOADERS
from tuner.data.splits import prepare_data
from tuner.errors import BadInput


@pytest.fixture
def openood_directory(workspace, monkeypatch):
    monkeypatch.setenv("OOD_TUNER_DATA", str(workspace.directory))
    return workspace.directory / "openood"


def prepare_suite(workspace, suite="cifar10", **changes):
    data = dict.fromkeys(["in_distribution", "validation_ood", "test_ood"], f"OpenOOD-{suite}")
    data |= {"outliers": None, **changes}
    return prepare_data(load_study(workspace.write_study(data=data, objectives=["cross_entropy"])))


def test_a_benchmark_follows_its_lists_and_has_class_names(workspace, openood_directory):
    write_openood_suite(openood_directory, "cifar10")
    hub_directory = torch.hub.get_dir()
    train, test = prepare_suite(workspace)
    assert torch.hub.get_dir() == hub_directory
    assert train.spec.classes == ["sea_lion", "apple"]
    assert (len(test.inputs), train.validation_ood["validation"].shape) == (54, (56, 32, 32, 3))
    assert {name + test.marks[name]: len(images) for name, images in test.ood.items()} == {
        "near-cifar100": 58,
        "near-tiny-imagenet†": 60,
        "far-mnist": 62,
        "far-svhn": 64,
        "far-textures": 66,
        "far-places365": 68,
    }


def test_supplied_archives_are_extracted_and_kept(workspace, openood_directory):
    write_openood_suite(openood_directory, "cifar100")
    archives = []
    for directory in list(openood_directory.iterdir()):
        archive_stem = openood_directory / directory.name.removeprefix("openood_")
        archive = shutil.make_archive(archive_stem, "zip", directory)
        shutil.rmtree(directory)
        if directory.name == "tin":  # Where an interrupted extraction leaves it.
            directory.mkdir()
            archive = shutil.move(archive, directory)
        archives.append(Path(archive))
    partial_download = openood_directory / "svhn/svhn.zipx1y2.part"
    partial_download.parent.mkdir()
    partial_download.touch()
    _, test = prepare_suite(workspace, "cifar100")
    assert len(test.ood["near-cifar10"]) == 58
    assert not partial_download.exists()
    assert all(archive.exists() for archive in archives)


def test_images_equal_those_of_torchvision_s_resize_and_center_crop(openood_directory):
    write_openood_suite(openood_directory, "cifar10")
    paths = sorted(openood_directory.glob("texture/test/sea_lion/*.png"))
    sizes = [(300, 447), (640, 480), (256, 256), (28, 28), (33, 32), (32, 35), (101, 67)]
    for path, size in zip(paths, sizes, strict=False):
        noise = Image.fromarray(generate_images(1, side=64)[0])
        noise.resize(size, Image.Resampling.NEAREST).save(path, format="jpeg")
    transform = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32)])
    expected = [np.asarray(transform(Image.open(path).convert("RGB"))) for path in paths]
    dataset = read_dataset("openood-cifar10-far-textures", (32, 32, 3))
    np.testing.assert_array_equal(dataset.train.inputs[: len(paths)], expected)


def test_a_known_set_is_marked_by_origin_although_its_pixels_differ(
    workspace, openood_directory, monkeypatch
):
    write_openood_suite(openood_directory, "cifar10")
    svhn = Dataset(Split(generate_images(200), np.repeat(["1", "2"], 100)), origin="svhn")
    monkeypatch.setitem(LOADERS, "svhn", lambda: svhn)
    _, test = prepare_suite(workspace, outliers="svhn")
    assert {name: mark for name, mark in test.marks.items() if mark} == {
        "near-tiny-imagenet": "†",
        "far-svhn": "*",
    }
    with pytest.raises(BadInput, match="far-svhn is the in-distribution data"):
        prepare_suite(workspace, in_distribution="svhn")

    write_images(workspace.directory / "tiny/train/n01/images", 30)
    (workspace.directory / "tiny/wnids.txt").touch()
    _, test = prepare_suite(workspace, outliers="tiny/train")
    assert test.marks["near-tiny-imagenet"] == "*†"


@pytest.mark.parametrize("suite", ["cifar10", "cifar100"])
def test_the_shipped_study_trains_on_the_whole_outlier_list(openood_directory, suite):
    write_openood_suite(openood_directory, suite)
    write_images(openood_directory / "tin597/train", 30)
    list_directory = openood_directory / "openood_benchmark_imglist/benchmark_imglist" / suite
    lines = [f"tin597/train/{index:03}.png -1\n" for index in range(30)]
    (list_directory / "train_tin597.txt").write_text("".join(lines))
    train, test = prepare_data(load_study(find_study(f"openood-{suite}")))
    assert train.outliers.shape == (30, 32, 32, 3)
    assert "".join(test.marks.values()) == "†"
