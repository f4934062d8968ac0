import os
import shutil
import socket

import pytest

from pipelines.cli import main
from tests.pipelines.project import Project
from tests.pipelines.servers import serve


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """No test may reach the store of whoever runs it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("ENGINERY_STORE", raising=False)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def enginery(capsys):
    """Runs the command in this process, and returns its status and all that it printed."""

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    return find


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory, free_port):
    weed = os.environ.get("ENGINERY_WEED") or shutil.which("weed")
    if not weed:
        pytest.skip("needs SeaweedFS: put `weed` on PATH, or set ENGINERY_WEED")
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    command = [weed, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-filer", "-s3"]
    command += [
        "-master.volumeSizeLimitMB=16",
        "-volume.max=100",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    for part in ("master", "volume", "filer", "s3"):
        command += [
            f"-{part}.port={port if part == 's3' else free_port()}",
            f"-{part}.port.grpc={free_port()}",
        ]
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}
    server = serve(command, folder, port, env=os.environ | keys)
    yield keys | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    server.kill()
    server.wait()
