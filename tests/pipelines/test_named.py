"""Named datasets, tested on synthetic files in the published formats and on the real files if available."""

import bz2
import dataclasses
import gzip
import hashlib
import http.server
import io
import os
import pickle
import tarfile
import threading

import numpy as np
import pytest
import scipy.io

from fastda.errors import UserError
from fastda.pipelines.datasets import download
from fastda.pipelines.datasets.download import Remote, ensure_downloaded
from fastda.pipelines.datasets.named import get_registry_entry, needs_download
from fastda.pipelines.datasets.registry import DATASET_REGISTRY
from fastda.pipelines.task import open_labelled, open_task, open_unlabelled
from tests.pipelines.files import list_label_names, write_class_directories, write_images

DIGITS = tuple("0123456789")


def create_random_pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def create_tar(members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


@pytest.fixture
def publish():
    """Return a function that serves bytes from a loopback server. Content None makes the response hang."""
    responses, shutdown_event = {}, threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in responses:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            shutdown_event.wait() if responses[self.path] is None else self.wfile.write(responses[self.path])

    def publish_file(path, content):
        responses[f"/{path}"] = content
        return Remote(path, f"http://127.0.0.1:{server.server_port}/{path}", hashlib.md5(content or b"").hexdigest())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield publish_file
        shutdown_event.set()
        server.shutdown()


def redirect_downloads(monkeypatch, publish, name, contents):
    """Redirect the downloads of the dataset `name` to the loopback server."""
    remotes = []
    for remote, content in zip(DATASET_REGISTRY[name].downloads, contents, strict=True):
        local = publish(remote.path, content)
        remotes.append(remote._replace(url=local.url, md5=local.md5))
    monkeypatch.setitem(DATASET_REGISTRY, name, dataclasses.replace(DATASET_REGISTRY[name], downloads=remotes))
    return remotes


def test_registry_lookup_accepts_name_variants():
    assert [get_registry_entry(data).digits for data in ("MNIST-M", "svhn:test", "office31:dslr")] == [
        True,
        True,
        False,
    ]
    assert [get_registry_entry(data) for data in ("./mnist", "mnist_photos", "office31", [])] == [None] * 4


def test_embedded_datasets_are_deterministic_and_disjoint():
    task = open_task("digits", "digits_photo", None, "nowhere")
    assert (task.classes, task.source.images.shape[1:3], task.target.images.shape[1:3]) == (DIGITS, (16, 16), (16, 16))
    np.testing.assert_array_equal(task.test.images, open_labelled("digits_photo", "nowhere", DIGITS).images)
    plain_test = open_unlabelled("digits", "nowhere")
    assert len({image.tobytes() for image in (*task.source.images, *plain_test.images)}) == 700 + 397
    # The splits partition all 1,797 digits: an overlap would change a class count.
    counts = np.bincount(task.source.labels) + np.bincount(task.target.labels) / 4 + np.bincount(task.test.labels) / 2
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


def test_mnist_is_downloaded_once_and_also_read_unzipped(tmp_path, publish, monkeypatch):
    arrays = [create_random_pixels(5, 28, 28), np.arange(5), create_random_pixels(2, 28, 28), np.array([4, 1])]
    remotes = redirect_downloads(monkeypatch, publish, "mnist", [gzip.compress(encode_idx(array)) for array in arrays])
    assert needs_download("mnist", tmp_path)
    task = open_task("mnist", "mnist", None, tmp_path)
    assert not needs_download("mnist", tmp_path)
    assert (tmp_path / remotes[0].path).stat().st_mode == (tmp_path / "MNIST/raw").stat().st_mode & 0o666 | 0o100000
    np.testing.assert_array_equal(task.source.images[..., 0], arrays[0])
    assert (len(task.target), task.test.labels.tolist()) == (5, [4, 1])

    for remote in remotes:
        publish(remote.path, b"gone")
    (tmp_path / remotes[3].path).unlink()
    (tmp_path / remotes[3].path).with_suffix("").write_bytes(encode_idx(np.array([9, 8])))
    assert open_labelled("mnist", tmp_path, DIGITS).labels.tolist() == [9, 8]
    os.truncate(tmp_path / remotes[2].path, 100)
    with pytest.raises(UserError, match="corrupt or incomplete"):
        open_labelled("mnist", tmp_path, DIGITS)


@pytest.mark.parametrize(("fault", "message"), [("checksum", "MD5 hash"), ("absent", "404"), ("stall", "timed out")])
def test_failed_download_cleans_up_and_lists_urls(tmp_path, publish, monkeypatch, fault, message):
    monkeypatch.setattr(download, "TIMEOUT", 0.2 if fault == "stall" else 30)
    first, second = publish("a.gz", None if fault == "stall" else b"data"), publish("b.gz", b"more")
    first = first._replace(url=first.url + "x") if fault == "absent" else first._replace(md5="0")
    with pytest.raises(UserError, match=message) as error:
        ensure_downloaded(tmp_path, [first, second])
    assert f"{first.url} as {tmp_path / 'a.gz'}; {second.url} as {tmp_path / 'b.gz'}" in str(error.value)
    assert os.listdir(tmp_path) == []


def test_extraction_keeps_only_regular_files_in_directory(tmp_path, publish):
    members = {"./set/a/b": b"1", "set/../../out": b"2", f"{tmp_path}/absolute": b"3", "set/link": "a/b", "other": b"4"}
    archive = publish("set.tar.gz", create_tar(members | {"set/large": b"5"}))
    ensure_downloaded(tmp_path / "root", [archive._replace(directory="set", skip=("large",))])
    actual_paths = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert actual_paths == {"root", "root/set.tar.gz", "root/set", "root/set/a", "root/set/a/b"}


def test_usps_reader_parses_libsvm(tmp_path):
    for name in ("usps.bz2", "usps.t.bz2"):
        (tmp_path / name).write_bytes(bz2.compress(b"1 1:-1.0 2:1.0 17:0.2 \n10 256:1\n"))
    dataset = open_labelled("usps", tmp_path, DIGITS)
    assert dataset.labels.tolist() == [0, 9]
    assert dataset.images[0, :2, :2, 0].tolist() == [[0, 255], [153, 128]]


@pytest.mark.parametrize(("name", "prefix"), [("svhn", ""), ("syn_digits", "SynthDigits/synth_")])
def test_mat_reader_transposes_images_and_maps_label_10(tmp_path, name, prefix):
    (tmp_path / "SynthDigits").mkdir()
    for split in ("train", "test"):
        scipy.io.savemat(
            tmp_path / f"{prefix}{split}_32x32.mat", {"X": create_random_pixels(32, 32, 3, 2), "y": [[10], [3]]}
        )
    dataset = open_labelled(name, tmp_path, DIGITS)
    assert dataset.labels.tolist() == [0, 3]
    np.testing.assert_array_equal(dataset.images[1], create_random_pixels(32, 32, 3, 2)[..., 1])


def test_mnist_m_is_downloaded_and_read(tmp_path, publish, monkeypatch):
    png = (write_images(tmp_path, "a.png") / "a.png").read_bytes()
    members = {"mnist_m/mnist_m_test/00.png": png, "mnist_m/mnist_m_test_labels.txt": b"00.png 7\n"}
    redirect_downloads(monkeypatch, publish, "mnist_m", [create_tar(members)])
    assert open_labelled("mnist_m", tmp_path, DIGITS).labels.tolist() == [7]


@pytest.mark.parametrize("version", ["bin", "py"])
def test_cifar_and_stl_share_nine_classes(tmp_path, version):
    planes, directory = create_random_pixels(10, 3, 32, 32), tmp_path / f"cifar-10-batches-{version}"
    directory.mkdir()
    for batch in (f"data_batch_{i}" for i in range(1, 6)):
        if version == "bin":
            np.column_stack([np.arange(10, dtype=np.uint8), planes.reshape(10, -1)]).tofile(directory / f"{batch}.bin")
        else:
            (directory / batch).write_bytes(pickle.dumps({"data": planes.reshape(10, -1), "labels": [*range(10)]}, 2))
    (tmp_path / "stl10_binary").mkdir()
    large = create_random_pixels(10, 96, 96, 3)
    for split in ("train", "test"):
        (tmp_path / f"stl10_binary/{split}_X.bin").write_bytes(large.transpose(0, 3, 2, 1).tobytes())
        (tmp_path / f"stl10_binary/{split}_y.bin").write_bytes(bytes(range(1, 11)))
    task = open_task("cifar9", "stl9", None, tmp_path)
    assert (
        list_label_names(task.source) == ["airplane", "car", "bird", "cat", "deer", "dog", "horse", "ship", "truck"] * 5
    )
    assert task.test.labels.tolist() == [0, 2, 1, 3, 4, 5, 6, 7, 8]
    np.testing.assert_array_equal(task.source.images[6], planes[7].transpose(1, 2, 0))
    np.testing.assert_array_equal(task.test.images[7], large[8].reshape(32, 3, 32, 3, 3).mean((1, 3)).round())


def test_cifar_pickle_does_not_execute_code(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "cifar-10-batches-py").mkdir()
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(MkdirPayload()))
    with pytest.raises(UserError, match="mkdir"):
        open_unlabelled("cifar9", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "target", "directory_names"),
    [
        ("office31:dslr", "office31:webcam", ("office31/dslr/images", "office31/webcam/images")),
        ("office_home:Art", "office_home:real_world", ("office_home/Art", "OfficeHomeDataset_10072016/Real World")),
        ("office_home:art", "office_home:real_world", ("office-home/Art", "office-home/Real_World")),
        ("office_home:clipart", "office_home:real_world", ("officehome/clipart", "officehome/real")),
        ("visda:train", "visda:validation", ("visda/train", "visda/validation")),
    ],
)
def test_photo_benchmark_is_evaluated_on_target(tmp_path, source, target, directory_names):
    write_class_directories(tmp_path / directory_names[0])
    write_class_directories(tmp_path / directory_names[1], ("dog",))
    task = open_task(source, target, None, tmp_path)
    assert (len(task.source), task.test.labels.tolist()) == (6, [1, 1])
    assert task.test is task.target


def test_office_home_accepts_tllib_root(tmp_path):
    write_class_directories(tmp_path / "Real_World")
    with pytest.raises(UserError, match="no stable download URL"):
        open_unlabelled("office_home:real_world", tmp_path)
    (tmp_path / "image_list").mkdir()
    (tmp_path / "image_list/Real_World.txt").touch()
    assert len(open_unlabelled("office_home:real_world", tmp_path)) == 6


def test_benchmark_class_ids_map_to_published_names(tmp_path):
    write_images(tmp_path, "image_CLEF/i/n1.JPEG", "image_CLEF/list/unused.png", "visda/test/trunk00/a.jpg")
    (tmp_path / "image_CLEF/list/iList.txt").write_bytes(b"/data/image-clef/i/n1.JPEG 7\r\n")
    (tmp_path / "visda/test/image_list.txt").write_text("trunk00/a.jpg 4\n")
    assert list_label_names(open_labelled("imageclef:i", tmp_path, ("horse", "dog"))) == ["dog"]
    assert list_label_names(open_labelled("visda:test", tmp_path, ("horse", "dog"))) == ["horse"]


@pytest.mark.parametrize("name", ["syn_digits", "office31:dslr", "imageclef:c", "office_home:art", "visda:train"])
def test_missing_manual_download_reports_url_and_path(tmp_path, name):
    with pytest.raises(UserError, match=f"https://.* {tmp_path}/"):
        open_unlabelled(name, tmp_path)


@pytest.mark.slow
def test_real_digit_datasets_have_consistent_labels(real_data):
    task = open_task("usps", "mnist", "mnist_m", real_data)
    assert (len(task.source), len(task.target)) == (7291, 60000)
    assert task.source.labels[:4].tolist() == [6, 5, 4, 7]
    assert task.target.labels[:4].tolist() == [5, 0, 4, 1]
    assert task.test.labels[:4].tolist() == [7, 2, 1, 0]
    assert open_labelled("svhn", real_data, DIGITS).labels[:5].tolist() == [5, 2, 1, 0, 6]


@pytest.mark.slow
def test_real_office31_manifest_matches_directories(real_data):
    listed = open_task(real_data / "office31/webcam.txt", "office31:webcam", None, real_data)
    source, test = ({dataset.get_path(i): dataset.labels[i] for i in range(len(dataset))} for dataset in listed[:3:2])
    assert len(source) == 795
    assert source == test
