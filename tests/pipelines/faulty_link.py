"""A proxy on loopback that spoils chosen HTTP transfers, as a bad link or a busy server does."""

import contextlib
import http.client
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FaultyLink(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.spoil("", "", [])
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def spoil(self, method, part, faults):
        """Each request with this method and this part in its path meets the next fault. None lets it by."""
        self._method, self._part, self.faults, self.requests = method, part, list(faults), []

    def fault_for(self, method, path, headers):
        if method != self._method or self._part not in path:
            return None
        self.requests.append(headers)
        return self.faults.pop(0) if self.faults else None


def _flipped(body):
    middle = len(body) // 2
    return body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        fault = self.server.fault_for(self.command, self.path, self.headers)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.close_connection = True
        if isinstance(fault, tuple):
            status, code = fault
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            return self.answer(status, {"Content-Length": len(text)}, text)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as server:
            sent = {"cut upload": body[: len(body) // 2], "flip upload": body and _flipped(body)}
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            server.request(self.command, self.path, sent.get(fault, body), headers)
            if fault == "cut upload":
                return None
            response = server.getresponse()
            content, headers = response.read(), dict(response.getheaders())
        headers.pop("Transfer-Encoding", None)
        headers.setdefault("Content-Length", len(content))
        if fault in ("cut", "reset", "stall", "short"):
            content = content[: len(content) // 2]
        if fault == "short":
            headers["Content-Length"] = len(content)
        self.answer(response.status, headers, _flipped(content) if fault == "flip" else content)
        if fault == "stall":
            self.connection.recv(1)  # until the client gives up
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass
