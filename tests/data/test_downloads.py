"""The real loaders, against archives in the real formats on a loopback server."""

import functools
import gzip
import hashlib
import http.server
import io
import pickle
import shutil
import socket
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.io
from helpers import generate_patterns
from PIL import Image
from pytorch_ood.dataset import img
from torchvision import datasets

from tuner.config import openood
from tuner.config.catalog import DATASETS
from tuner.data import arrays, corruptions, downloads
from tuner.data.sources.builtin import LOADERS
from tuner.errors import BadInput

IMAGES, LABELS = generate_patterns(range(10), 2, 0, size=32)


class Server:
    def __init__(self, directory, port, requests):
        self.directory, self.url, self.requests = directory, f"http://127.0.0.1:{port}/", requests

    def add_file(self, name, content):
        (self.directory / name).write_bytes(content)
        return compute_md5(content)

    def add_archive(self, name, members):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz" if name.endswith("gz") else "w") as archive:
            for path, content in members.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        return self.add_file(name, buffer.getvalue())


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def serialize(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("OOD_TUNER_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            if self.command == "GET":
                requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield Server(tmp_path, http_server.server_port, requests)
        http_server.shutdown()


def test_every_listed_name_has_a_loader():
    outlier_sets = {name for name in openood.SUITE_DATASETS if name.endswith("-outliers")}
    assert set(DATASETS) == {*LOADERS, *openood.SUITES, *outlier_sets}


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_downloaded_once_by_concurrent_callers(server, monkeypatch, name):
    dataset_class = getattr(datasets, name.upper())
    rows = IMAGES.transpose(0, 3, 1, 2).reshape(len(IMAGES), -1)
    batch = pickle.dumps({"data": rows, "labels": LABELS.tolist()})
    meta = pickle.dumps({dataset_class.meta["key"]: list("abcdefghij")})
    members = {"train": batch, "test": batch, dataset_class.meta["filename"]: meta}
    members = {f"{dataset_class.base_folder}/{path}": content for path, content in members.items()}
    monkeypatch.setattr(
        dataset_class, "tgz_md5", server.add_archive(dataset_class.filename, members)
    )
    monkeypatch.setattr(dataset_class, "url", server.url + dataset_class.filename)
    monkeypatch.setattr(dataset_class, "train_list", [["train", compute_md5(batch)]])
    monkeypatch.setattr(dataset_class, "test_list", [["test", compute_md5(batch)]])
    monkeypatch.setattr(dataset_class, "meta", dataset_class.meta | {"md5": compute_md5(meta)})
    with ThreadPoolExecutor(4) as pool:
        for dataset in pool.map(lambda _: LOADERS[name](), range(4)):
            assert (dataset.train.inputs == IMAGES).all()
            assert dataset.class_names["2"] == "c"
            assert dataset.origin == name
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("name", "dataset_class"), [("mnist", datasets.MNIST), ("fashion-mnist", datasets.FashionMNIST)]
)
@pytest.mark.parametrize("is_manual", [False, True])
def test_mnist_is_downloaded_or_read_from_supplied_files(
    server, monkeypatch, name, dataset_class, is_manual
):
    gray = IMAGES[:, :28, :28, 0]
    images = gzip.compress(struct.pack(">4i", 2051, *gray.shape) + gray.tobytes())
    labels = gzip.compress(struct.pack(">2i", 2049, len(LABELS)) + LABELS.astype("u1").tobytes())
    resources = [
        (file, server.add_file(file, images if "images" in file else labels))
        for file, _ in dataset_class.resources
    ]
    monkeypatch.setattr(dataset_class, "mirrors", [server.url + "gone/", server.url])
    monkeypatch.setattr(dataset_class, "resources", resources)
    if is_manual:
        monkeypatch.setattr(dataset_class, "mirrors", [server.url + "gone/"])
        with pytest.raises(BadInput) as raised:
            LOADERS[name]()
        for file, _ in resources:
            shutil.copy(server.directory / file, str(raised.value).partition(" files in ")[2][:-1])
    dataset = LOADERS[name]()
    assert (dataset.test.inputs == gray[..., None]).all()
    assert dataset.test.labels.tolist() == list(map(str, LABELS))


def test_svhn_is_downloaded(server, monkeypatch):
    contents = {"X": IMAGES.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
    checksum = server.add_file("svhn.mat", serialize(lambda file: scipy.io.savemat(file, contents)))
    splits = {
        split: [server.url + "svhn.mat", f"{split}.mat", checksum] for split in ("train", "test")
    }
    monkeypatch.setattr(datasets.SVHN, "split_list", splits)
    dataset = LOADERS["svhn"]()
    assert (dataset.train.inputs == IMAGES).all()
    assert dataset.train.labels.tolist() == list(map(str, LABELS))
    assert dataset.origin == "svhn"


@pytest.mark.parametrize(
    ("name", "dataset_class", "border"),
    [("lsun-resize", img.LSUNResize, 0), ("lsun-crop", img.LSUNCrop, 2)],
)
def test_lsun_is_downloaded_and_its_border_removed(
    server, monkeypatch, name, dataset_class, border
):
    padded = np.pad(IMAGES, ((0, 0), (border, border), (border, border), (0, 0)))
    members = {
        f"{dataset_class.base_folder.rstrip('/')}/{index:02}.png": serialize(
            functools.partial(Image.fromarray(image).save, format="png")
        )
        for index, image in enumerate(padded)
    }
    monkeypatch.setattr(
        dataset_class, "tgz_md5", server.add_archive(dataset_class.filename, members)
    )
    monkeypatch.setattr(dataset_class, "url", server.url + dataset_class.filename)
    assert (LOADERS[name]().train.inputs == IMAGES).all()


def test_cifar10_c_is_downloaded_and_filtered_by_class(server, monkeypatch):
    contents = dict.fromkeys(corruptions.CORRUPTIONS, IMAGES) | {"labels": LABELS}
    members = {
        f"CIFAR-10-C/{name}.npy": serialize(functools.partial(np.save, arr=array))
        for name, array in contents.items()
    }
    monkeypatch.setattr(img.CIFAR10C, "md5hash", server.add_archive("CIFAR-10-C.tar", members))
    monkeypatch.setattr(img.CIFAR10C, "url", server.url + "CIFAR-10-C.tar")
    dataset = corruptions.load_corruptions(
        "cifar10-c", arrays.TestData(IMAGES, LABELS, {}), ["3", "5"]
    )
    assert dataset.name == "CIFAR-10-C"
    assert dataset.labels.tolist() == [0, 0, 1, 1]
    assert (dataset.inputs["fog"] == IMAGES[np.isin(LABELS, [3, 5])]).all()


def test_a_failed_download_says_where_to_put_the_files(server, monkeypatch):
    monkeypatch.setattr(datasets.CIFAR10, "url", server.url + "gone.tar.gz")
    with pytest.raises(BadInput, match=r"could not download cifar10 .*404.*cache/cifar10"):
        LOADERS["cifar10"]()


def test_a_stalled_download_times_out(server, monkeypatch):
    monkeypatch.setattr(downloads, "READ_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        url = f"http://127.0.0.1:{silent_server.getsockname()[1]}/cifar.tar.gz"
        monkeypatch.setattr(datasets.CIFAR10, "url", url)
        with pytest.raises(BadInput, match=r"could not download cifar10 .*timed out"):
            LOADERS["cifar10"]()


def test_an_unwritable_cache_is_named_as_the_cause(server, monkeypatch):
    server.add_file("file", b"")
    monkeypatch.setenv("OOD_TUNER_DATA", str(server.directory / "file"))
    monkeypatch.setattr(datasets.CIFAR10, "url", server.url + "gone.tar.gz")
    with pytest.raises(BadInput, match="file/cifar10 is not writable. Set OOD_TUNER_DATA"):
        LOADERS["cifar10"]()
