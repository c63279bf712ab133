import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import av
import pytest
from pictures import MODEL, dark_images
from PIL import Image
from servers import until
from tiny import trained_net

import driftwise
from driftwise.cli import main
from driftwise.data import Preprocessing
from driftwise.data.camera import Camera

PICTURES = [Image.fromarray((255 * x).byte().permute(1, 2, 0).numpy()) for x in dark_images()]
SECRET = "s3cr3t"


@contextmanager
def rtsp_camera(folder, port, side):
    """MediaMTX, with nothing but RTSP over TCP on loopback, and a thread that publishes to it."""
    off = dict.fromkeys(("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt"), False)
    users = [{"user": "cam", "pass": SECRET, "permissions": [{"action": "publish"}, {"action": "read"}]}]
    rtsp = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "authInternalUsers": users}
    (folder / "server.yml").write_text(json.dumps({**off, **rtsp, "paths": {"yard": {}}}))
    server, address = (
        subprocess.Popen(["mediamtx", "server.yml"], cwd=folder),
        f"rtsp://cam:{SECRET}@127.0.0.1:{port}/yard",
    )

    def publish():
        while server.poll() is None:
            with suppress(av.FFmpegError, OSError), av.open(address, "w", "rtsp", {"rtsp_transport": "tcp"}) as out:
                stream = out.add_stream("libx264", 25, {"tune": "zerolatency", "g": "5"}, width=side, height=side)
                for picture in PICTURES * 30:
                    out.mux(stream.encode(av.VideoFrame.from_image(picture.resize((side, side)))))
                    time.sleep(0.04)
            time.sleep(0.1)

    (publisher := threading.Thread(target=publish)).start()
    try:
        yield address
    finally:
        server.terminate()
        server.wait()
        publisher.join()


def test_rows_go_on_and_the_state_is_kept_when_the_rtsp_server_restarts(tmp_path):
    if not shutil.which("mediamtx"):
        stop = pytest.fail if os.environ.get("DRIFTWISE_REQUIRE_DATA") else pytest.skip
        stop("it needs MediaMTX on the PATH: micromamba install -c conda-forge mediamtx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    out, state, command = tmp_path / "rows.jsonl", tmp_path / "camera.state", None

    def count():
        assert command.poll() is None, command.stdout.read()
        return out.read_text().count("\n") if out.exists() else 0

    try:
        with rtsp_camera(tmp_path, port, 32) as address:
            flags = ["predict", *MODEL, "--data", address, "--out", out, "--state", state]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            command = subprocess.Popen([sys.executable, "-m", "driftwise", *flags], **streams)
            until(lambda: count() >= 10)
        with rtsp_camera(tmp_path, port, 48):
            before = count()
            until(lambda: count() >= before + 20)
            command.send_signal(signal.SIGTERM)
            said = command.communicate(timeout=60)[0]
    finally:
        command and command.kill()
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    times = [datetime.fromisoformat(row["time"]) for row in rows]
    assert command.returncode == 0 and "Reconnecting" in said and "frames again" in said
    assert times == sorted(times) and all(row["prediction"] is not None and row["skipped"] >= 0 for row in rows)
    assert driftwise.load(state, trained_net()).health.drift == pytest.approx(rows[-1]["drift"], abs=1e-5)
    assert SECRET.encode() not in said.encode() + out.read_bytes() + state.read_bytes()


@pytest.fixture
def http_camera():
    """Motion JPEG, at 100 frames a second."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401 if "locked" in self.path else 200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for picture in PICTURES * 20:
                    picture.save(file := BytesIO(), "JPEG")
                    head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
                    self.wfile.write(head + file.getvalue() + b"\r\n")
                    time.sleep(0.01)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"http://cam:{SECRET}@127.0.0.1:{server.server_port}/video?pwd={SECRET}"
        server.shutdown()


def test_a_slow_reader_gets_the_newest_frame_and_counts_the_rest(http_camera):
    camera, seconds = Camera(http_camera, 2), []
    for batch in camera.batches(1, Preprocessing()):
        seconds += batch.seconds
        until(lambda: camera._newest and camera._newest[0] > camera.skipped + 10)
    assert camera.skipped >= 9 and seconds[1] > seconds[0]


def test_a_second_call_goes_on_in_the_same_file(http_camera, tmp_path, monkeypatch):
    begin = Camera.__init__
    monkeypatch.setattr(Camera, "__init__", lambda camera, address: begin(camera, address, 5))
    flags = ["predict", *MODEL, "--data", http_camera, "--state", str(tmp_path / "a.state"), "--out"]
    out = tmp_path / "rows.csv"
    for _ in range(2):
        assert main([*flags, str(out)]) == 0
        out.write_bytes(out.read_bytes() + b"half a ro")
    assert [row["time"] is not None for row in csv.DictReader(out.open())] == [True] * 10 + [False]
    (other := tmp_path / "other.csv").write_text("mine\n")
    assert main([*flags, str(other)]) == 1 and other.read_text() == "mine\n"


def test_assess_takes_frames_from_a_camera(http_camera, tmp_path, capsys):
    assert main(["assess", *MODEL, "--data", http_camera, "--frames", "20", "--out", str(tmp_path / "out")]) == 0
    assert json.loads((tmp_path / "out/assessment.json").read_text())["images"] == 20
    assert not any(SECRET in path.read_text() for path in tmp_path.glob("out/*.*"))


@pytest.mark.parametrize(("command", "cause"), [("predict", "401"), ("run", "Error")])
def test_no_error_shows_the_password(http_camera, tmp_path, capsys, command, cause):
    address = http_camera.replace("video", "locked")
    assert main([command, *MODEL, "--data", address, "--out", str(tmp_path / "rows.csv")]) == 1
    said = "".join(capsys.readouterr())
    assert cause in said and SECRET not in said


@pytest.mark.parametrize(
    "rest", ["me:s3cr3t@x@cam/", "me:s3cr3t/x@cam/", "cam/?pwd=x@s3cr3t", "cam/user=me_pass=s3cr3t"]
)
def test_a_cameras_name_has_no_part_of_a_password(rest):
    assert Camera(f"RTSP://{rest}").name in ("rtsp://cam", "rtsp://…")
