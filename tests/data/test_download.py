"""Data set downloads, from an HTTP server on the loopback interface."""

import gzip
import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from surefoot.data import cifar10, mnist
from surefoot.data.download import Archive, ensure_downloaded
from surefoot.errors import SurefootError

CONTENT = b"0123456789" * 100
COMPRESSED_CONTENT = gzip.compress(CONTENT)


class FileServer:
    """Serves the files of a directory on a free loopback port."""

    def __init__(self, directory):
        self.directory = directory
        handler = partial(SimpleHTTPRequestHandler, directory=directory)
        self.http_server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.http_server.server_port}"
        threading.Thread(target=self.http_server.serve_forever, args=[0.01], daemon=True).start()

    def add_archive(self, name, content, file_sizes):
        (self.directory / name).write_bytes(content)
        return Archive(f"{self.url}/{name}", hashlib.md5(content).hexdigest(), file_sizes)

    def stop(self):
        self.http_server.shutdown()
        self.http_server.server_close()


@pytest.fixture
def server(tmp_path_factory):
    file_server = FileServer(tmp_path_factory.mktemp("server"))
    yield file_server
    file_server.stop()


def create_tar_gz(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def list_file_names(directory):
    return sorted(file.name for file in directory.iterdir() if file.name != ".lock")


def test_ensure_downloaded_replaces_truncated_file_and_keeps_complete_one(server, tmp_path):
    archive = server.add_archive("a.gz", COMPRESSED_CONTENT, {"a": 1000})
    (tmp_path / "a").write_bytes(CONTENT[:10])
    ensure_downloaded([archive], tmp_path)
    server.stop()
    ensure_downloaded([archive], tmp_path)
    assert (tmp_path / "a").read_bytes() == CONTENT
    assert list_file_names(tmp_path) == ["a"]


def test_ensure_downloaded_leaves_no_files_after_checksum_mismatch(server, tmp_path):
    archive = server.add_archive("a.gz", COMPRESSED_CONTENT, {"a": 1000})
    directory = tmp_path / "new"
    with pytest.raises(SurefootError, match="checksum is wrong"):
        ensure_downloaded([Archive(archive.url, "0" * 32, archive.files)], directory)
    assert list_file_names(directory) == []


def test_connection_error_names_files_directory_and_urls(server, tmp_path):
    archives = [server.add_archive(f"{name}.gz", COMPRESSED_CONTENT, {name: 1000}) for name in "ab"]
    server.stop()
    (tmp_path / "b").write_bytes(b"0123")
    with pytest.raises(SurefootError) as error:
        ensure_downloaded(archives, tmp_path)
    message = str(error.value)
    assert f"In {tmp_path}: a is missing, b has 4 of 1,000 bytes" in message
    assert archives[1].url in message
    assert "\n" not in message


def test_ensure_downloaded_extracts_local_archive_without_server(server, tmp_path):
    content = create_tar_gz({"inner/a": CONTENT, "inner/other": b""})
    archive = server.add_archive("a.tar.gz", content, {"a": 1000})
    server.stop()
    (tmp_path / "a.tar.gz").write_bytes(content)
    ensure_downloaded([archive], tmp_path)
    assert list_file_names(tmp_path) == ["a", "a.tar.gz"]


@pytest.mark.slow
@pytest.mark.parametrize("data_class", [mnist.MNIST, mnist.FashionMNIST])
def test_mnist_downloads_and_reads_idx_files(data_class, server, tmp_path, monkeypatch):
    checksums = []
    for name, size in mnist.FILE_SIZES.items():
        header_size = 16 if "images" in name else 8
        fill_value = 3 if "t10k" in name else 1
        content = bytes(header_size) + bytes([fill_value]) * (size - header_size)
        archive = server.add_archive(f"{name}.gz", gzip.compress(content, 1), {name: size})
        checksums.append(archive.md5)
    monkeypatch.setattr(data_class, "url", server.url)
    monkeypatch.setattr(data_class, "md5s", checksums)
    data = data_class(tmp_path).prepare_and_setup()
    assert data.inputs.shape == (70_000, 1, 28, 28)
    assert data.inputs[data.splits.test].unique().tolist() == [3]
    assert set(data.reveal_test_targets()) == {3}
    assert set(data.targets[data.splits.train]) == {1}


@pytest.mark.slow
def test_cifar10_downloads_and_reads_records(server, tmp_path, monkeypatch):
    red_pixels = bytes([255] * 1024 + [0] * 2048)
    files = {
        f"bin/{name}": (bytes([label]) + red_pixels) * 10_000
        for label, name in enumerate(cifar10.FILES)
    }
    archive = server.add_archive("cifar.tar.gz", create_tar_gz(files), cifar10.ARCHIVE.files)
    monkeypatch.setattr(cifar10, "ARCHIVE", archive)
    data = cifar10.CIFAR10(tmp_path).prepare_and_setup()
    assert data.inputs[59_999].float().mean((1, 2)).tolist() == [255, 0, 0]
    assert {data.task.classes[label] for label in data.reveal_test_targets()} == {"dog"}
