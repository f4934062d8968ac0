"""Starts a server on loopback."""

import socket
import subprocess

from tests.pipelines.project import wait_for


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def serve(command, folder, port, **options):
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log, **options)
    wait_for(lambda: listening(port) or server.poll() is not None)
    assert server.poll() is None, (folder / "server.log").read_text()
    return server
