"""A fake of the part of Hugging Face's hub that serves files, on this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class FakeHub:
    def __init__(self):
        self.refs, self.commits, self.requests = {}, {}, []
        self.answering = threading.Event()
        self.answering.set()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                hub.requests.append((self.path, self.headers.get("Authorization")))
                hub.answering.wait()
                status, headers, body = hub.answer(self.path)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": str(len(body))}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a client that gave up has closed its end
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repo, folder, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[repo, commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.refs[repo, branch] = commit
        return commit

    def answer(self, path):
        repo, _, rest = path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = self.refs.get((repo, revision), revision)
        if all(repo != known for known, _ in self.commits):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (repo, commit) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if (body := self.commits[repo, commit].get(name)) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body

    def stop(self):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()
