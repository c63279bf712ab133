import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import miniatures
import pytest

from driftwise.data import read
from driftwise.data.benchmarks import BENCHMARKS, locate
from driftwise.data.downloads import Download
from driftwise.errors import DriftwiseError


@pytest.fixture
def server(monkeypatch):
    """Serves `replies` on loopback, one for each request, and then 404."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not replies:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(replies.pop(0))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", replies=replies)
        http.shutdown()


def md5(content):
    return f"md5:{hashlib.md5(content).hexdigest()}"


def packed(kind, *names, link=None):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in names:
                archive.writestr(name, "content")
    else:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name in names:
                entry = tarfile.TarInfo(name)
                entry.size, entry.type, entry.linkname = (
                    (0, tarfile.SYMTYPE, link) if link else (7, tarfile.REGTYPE, "")
                )
                archive.addfile(entry, io.BytesIO(b"content"))
    return buffer.getvalue()


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def test_a_benchmark_is_downloaded_unpacked_and_not_fetched_again(server, tmp_path, monkeypatch):
    miniatures.cifar10c(tmp_path / "published")
    downloads = []
    for official in BENCHMARKS["cifar10c"].downloads:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz" if official.name.endswith("gz") else "w") as archive:
            archive.add(tmp_path / "published" / official.unpacks, official.unpacks)
        server.replies.append(buffer.getvalue())
        downloads.append(replace(official, url=f"{server.url}/{official.name}", checksum=md5(buffer.getvalue())))
    monkeypatch.setitem(BENCHMARKS, "cifar10c", replace(BENCHMARKS["cifar10c"], downloads=tuple(downloads)))
    path = locate("cifar10c", tmp_path / "mine", download=True)
    assert files(tmp_path / "mine") == files(tmp_path / "published")
    assert len(read(locate("cifar10c", path, download=True)).source) == 40


def test_a_bad_transfer_is_tried_again(server, tmp_path):
    server.replies += [b"who", b"whole"]
    Download(f"{server.url}/list.txt", md5(b"whole"), "set").fetch(tmp_path)
    assert (files(tmp_path), (tmp_path / "set" / "list.txt").read_text()) == (["set/list.txt"], "whole")


@pytest.mark.parametrize(
    ("name", "checksum", "replies"),
    [
        ("list.txt", md5(b"whole"), [b"wrong"] * 3),
        ("list.txt", md5(b"whole"), []),
        ("boxes.json", None, [b'{"frames": [']),
        ("img.zip", None, [b"<html>Please log in</html>"]),
        ("img.zip", None, [packed("zip", "a").replace(b"content", b"damaged")]),
    ],
    ids=["checksum", "missing", "cut", "page", "damaged"],
)
def test_a_bad_file_is_never_left_behind(server, tmp_path, name, checksum, replies):
    server.replies += replies
    with pytest.raises(DriftwiseError, match=f"by hand: Put {server.url}/{name} in"):
        Download(f"{server.url}/{name}", checksum).fetch(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("name", ["../../../outside", "set/..\\..\\outside", "{folder}/outside"])
def test_an_archive_cannot_write_outside_its_folder(server, tmp_path, kind, name):
    server.replies.append(packed(kind, "set/a", name.format(folder=tmp_path)))
    with pytest.raises(DriftwiseError, match="unsafe"):
        Download(f"{server.url}/set.{kind}", None, unpacks="set").fetch(tmp_path / "data")
    assert files(tmp_path) == []


def test_an_archive_cannot_make_links(server, tmp_path):
    server.replies.append(packed("tar", "set", link=str(tmp_path)))
    with pytest.raises(DriftwiseError, match="is a link"):
        Download(f"{server.url}/set.tar", None, unpacks="set").fetch(tmp_path)
    assert not any(tmp_path.iterdir())


def test_the_users_own_archive_is_checked_and_none_of_their_files_is_replaced(server, tmp_path):
    archive = packed("zip", "set/a", "notes/mine", "notes/theirs")
    (tmp_path / "set.zip").write_bytes(archive)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine").write_text("mine")
    with pytest.raises(DriftwiseError, match="does not have the md5 checksum"):
        Download(f"{server.url}/set.zip", md5(b"other"), unpacks="set").fetch(tmp_path)
    Download(f"{server.url}/set.zip", md5(archive), unpacks="set").fetch(tmp_path)
    assert files(tmp_path) == ["notes/mine", "notes/theirs", "set.zip", "set/a"]
    assert (tmp_path / "notes" / "mine").read_text() == "mine"


def test_a_download_gets_the_usual_permissions(server, tmp_path):
    server.replies.append(b"{}")
    Download(f"{server.url}/a.json", md5(b"{}")).fetch(tmp_path)
    (tmp_path / "usual").touch()
    assert (tmp_path / "a.json").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_what_is_unpacked_gets_the_usual_permissions_too(server, tmp_path, kind):
    server.replies.append(archive := packed(kind, "set/a"))
    Download(f"{server.url}/set.{kind}", md5(archive), unpacks="set").fetch(tmp_path)
    (tmp_path / "usual").mkdir()
    (tmp_path / "usual/a").touch()
    for name in (".", "a"):
        assert (tmp_path / "set" / name).stat().st_mode == (tmp_path / "usual" / name).stat().st_mode
