"""Against a server on the loopback interface."""

import gzip
import http.server
import io
import shlex
import tarfile
import threading

import pytest

from mlhpc.data_prep import unpack
from mlhpc.errors import InputError
from mlhpc.utils.progress import Progress
from tests.support.commands import mlhpc, mlhpc_json
from tests.support.data import contents, mounted

SMALL = "cosmoUniverse_2019_05_4parE_tf_small.tgz"


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        if name not in server.files or (self.command == "GET" and server.allowed == 0):
            return self.send_error(404)
        content, tag = server.files[name], f'"{hash(server.files[name])}"'
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.headers.get("If-Range", tag) == tag else 0
        self.send_response(206 if start else 200)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", str(len(content) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        if self.command == "GET":
            server.starts.append(start)
            server.allowed -= 1
            self.wfile.write(content[start:][: server.at_most])

    do_HEAD = do_GET


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.starts, server.at_most, server.allowed = {}, [], None, -1
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def download(server, name, root, *words, status=0):
    address = f"--base-url=http://127.0.0.1:{server.server_port}"
    return mlhpc("data", "download", name, root, address, *words, status=status, env={"no_proxy": "*"})


def archive(files, mode="w:gz", **attributes):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            for key, value in {"size": len(content), **attributes}.items():
                setattr(member, key, value)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def test_a_download_resumes_within_a_command_and_across_two(server, official, tmp_path):
    wanted, root = contents(official("cosmoflow")), tmp_path / "my data"
    server.files[SMALL] = archive({f"wrapper/{name}": content for name, content in wanted.items()})
    server.at_most, server.allowed = len(server.files[SMALL]) // 3 + 1, 2
    assert "404" in download(server, "cosmoflow", root, "--set=small", status=3).stderr
    assert "is unfinished" in mlhpc("data", "verify", "cosmoflow", root, status=1).stdout
    server.allowed = -1
    download(server, "cosmoflow", root, "--set=small")
    assert "already holds" in download(server, "cosmoflow", root, "--set=small").stdout
    assert server.starts == [0, server.at_most, 2 * server.at_most]
    assert {name: content for name, content in contents(root).items() if name != "making.json"} == wanted


def test_a_file_that_changed_on_the_server_starts_over(server, tmp_path):
    server.files[SMALL], server.at_most, server.allowed = archive({"train/a": b"old"}), 50, 1
    download(server, "cosmoflow", tmp_path, "--set=small", status=3)
    server.files[SMALL], server.at_most, server.allowed = archive({"train/b": b"new"}), None, -1
    download(server, "cosmoflow", tmp_path, "--set=small")
    assert contents(tmp_path / "train") == {"b": b"new"}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (archive({"../../../escaped": b"x"}), "points outside"),
        (archive({"/escaped": b"x"}), "points outside"),
        (archive({"link": b""}, type=tarfile.SYMTYPE, linkname=".."), "is a link or a device"),
        (archive({"a": bytes(600), "b": bytes(600)}, "w")[:1536], "not a whole tar archive"),
        (archive({"a": bytes(600)})[:-8] + bytes(8), "not a whole tar archive"),
        (b"<html>Please log in</html>", "not a whole tar archive"),
    ],
    ids=["parent", "absolute", "link", "cut between members", "gzip checksum", "a web page"],
)
def test_an_unsafe_or_broken_archive_is_refused(server, content, said, tmp_path):
    server.files[SMALL] = content
    assert said in download(server, "cosmoflow", tmp_path / "data", "--set=small", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_the_published_checksum_is_demanded(server, tmp_path):
    for name in ("s2ef_train_200K", "s2ef_val_id"):
        server.files[f"{name}.tar"] = archive({f"{name}/{name}/0.txt.xz": name.encode()}, "w")
    assert "not the published f8d0909c" in download(server, "oc20", tmp_path, "--set=200k", status=2).stderr
    assert "mlhpc data convert oc20" in download(server, "oc20", tmp_path, "--set=200k", "--no-checksum").stdout
    assert (tmp_path / "val" / "0.txt.xz").read_text() == "s2ef_val_id"


def test_free_space_is_checked_first(server, tmp_path):
    server.files[SMALL] = bytes(2**20)
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=2m", "none") as small:
        assert "needs about" in download(server, "cosmoflow", small, "--set=small", status=2).stderr
    assert server.starts == []


def test_deepcam_gets_its_globus_command(tmp_path):
    command = mlhpc_json("data", "download", "deepcam", tmp_path / "a $(b)", "--endpoint=mine")["globus_command"]
    assert shlex.split(command)[-2:] == ["0b226e2c-4de0-11ea-971a-021304b0cca7:/", f"mine:{tmp_path}/a $(b)/"]
    said = mlhpc("data", "download", "deepcam", tmp_path).stdout
    assert said.endswith(f"then: mlhpc data verify deepcam {tmp_path}/All-Hist\n")


def test_the_ready_databases_are_offered_before_the_raw_frames(server, tmp_path):
    said = download(server, "oc20", tmp_path / "raw", status=3).stderr
    assert "--set lmdb" in said.splitlines()[0] and "mlperf-oc20/" in said.splitlines()[0]
    for words in (["--set=lmdb"], ["--globus"]):
        said = mlhpc("data", "download", "oc20", tmp_path, *words).stdout
        assert "7008326a-def1-11eb-9b4d-47c0f9282fb8:/" in said and "then: mlhpc data verify oc20" in said


def test_a_download_leaves_the_users_hidden_files_alone(server, tmp_path):
    (tmp_path / ".download").mkdir()
    (tmp_path / ".download" / "lock").write_text("mine")
    server.files[SMALL] = archive({"train/a": b"a"})
    download(server, "cosmoflow", tmp_path, "--set=small")
    assert contents(tmp_path / ".download") == {"lock": b"mine"}


def header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("a")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (header(10**9), "over 200 times its size"),
        (header(0, tarfile.DIRTYPE) * 50_000, "over 200 times its size"),
        (header(10**10, tarfile.GNUTYPE_LONGNAME), "a header has 10,000,000,000 bytes, above the limit"),
        (header(0, tarfile.XHDTYPE) * 5000, "not a whole tar archive"),
    ],
    ids=["a huge member", "endless members", "a huge header", "endless headers"],
)
def test_an_archive_beyond_the_limits_is_refused(content, said, tmp_path):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(content))
    with pytest.raises(InputError, match=said):
        unpack.unpack(tmp_path / "a.tgz", tmp_path, "a.tgz", Progress(False))
