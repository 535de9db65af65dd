"""Stores on loopback: a web server that fails to order, and the parts that all of them share."""

import contextlib
import email.utils
import hashlib
import http.server
import os
import socket
import ssl
import subprocess
import threading
import urllib.parse
from pathlib import PurePosixPath


def isolate(monkeypatch, tmp_path):
    """Whatever the user's environment says, no request leaves this machine."""
    for name in list(os.environ):
        if name.upper().startswith(
            ("AWS_", "MONSOON_WEBHDFS", "MONSOON_S3", "MONSOON_STORE", "MONSOON_CACHE")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MONSOON_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "unset")
    monkeypatch.setenv("KRB5_CONFIG", os.devnull)
    monkeypatch.setenv("KRB5CCNAME", f"FILE:{tmp_path}/tickets")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def refusing_address():
    """A port of ours on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def make_certificate(folder):
    """One file, with the key and a self-signed certificate for 127.0.0.1."""
    path = folder / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    path.write_bytes(
        subprocess.run(
            [*command.split(), *names, "-keyout", "-"], capture_output=True, check=True
        ).stdout
    )
    return path


def read_tree(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        parts = urllib.parse.urlsplit(self.path)
        self.name = urllib.parse.unquote(parts.path)
        self.query = dict(urllib.parse.parse_qsl(parts.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.name, self.query, self.headers))
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            self.server.answer(self)

    do_HEAD = do_GET = do_PUT = do_POST = do_DELETE = do_PROPFIND = do_MKCOL = serve

    def reply(self, status, body=b"", headers=None, cut_at=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut_at])
        self.close_connection = cut_at is not None

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.requests = []
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if certificate else 'http'}://{self.address}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        raise NotImplementedError


class Web(Server):
    """Serves `files`. Each GET takes the next of `faults`: a status, ("cut", bytes), or a function
    of the request, which returns one of those or None."""

    def __init__(self, certificate=None):
        super().__init__(certificate)
        self.files, self.redirects, self.faults = {}, {}, []
        self.validator, self.has_ranges, self.token = "ETag", True, None
        self.pages = {}  # HTML, by the name of its folder
        self.head_status = None  # with it, a HEAD tells nothing

    def downloads(self, name):
        """The Range header of each GET."""
        asked = (each for each in self.requests if each[:2] == ("GET", f"/{name}"))
        return [headers["Range"] for *_, headers in asked]

    def answer(self, request):
        if request.command in ("PROPFIND", "MKCOL"):
            request.reply(500)
            return
        name = request.name[1:]
        fault = self.faults.pop(0) if request.command != "HEAD" and self.faults else None
        fault = fault(request) if callable(fault) else fault
        if isinstance(fault, int):
            request.reply(fault)
        elif self.token != request.query.get("token"):
            request.reply(403)
        elif name in self.redirects:
            request.reply(302, headers={"Location": self.redirects[name]})
        elif request.command == "HEAD" and self.head_status:
            request.reply(self.head_status)
        elif request.command == "PUT":
            self.files[name] = request.body
            request.reply(201)
        elif name in self.pages:
            request.reply(200, self.pages[name].encode(), {"Content-Type": "text/html"})
        elif name in self.files:
            self.send_file(request, self.files[name], fault[1] if fault else None)
        else:
            self.send_index(request, name)

    def send_file(self, request, data, cut_at):
        digest = hashlib.sha256(data).hexdigest()
        versions = {
            "ETag": f'"{digest}"',
            "Last-Modified": email.utils.formatdate(int(digest[:7], 16), usegmt=True),
        }
        headers = {self.validator: versions[self.validator]} if self.validator else {}
        if not (self.has_ranges and request.headers["Range"]):
            request.reply(200, data, headers, cut_at)
            return
        start = int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        request.reply(206, data[start:], headers, cut_at)

    def send_index(self, request, name):
        folder = name.rstrip("/") + "/"
        below = (each.removeprefix(folder) for each in self.files if each.startswith(folder))
        links = sorted({urllib.parse.quote("".join(each.partition("/")[:2])) for each in below})
        if not links:
            request.reply(404)
        elif name != folder:
            request.reply(301, headers={"Location": f"/{urllib.parse.quote(folder)}"})
        else:
            page = "".join(f'<a href="{link}">x</a>' for link in ["../", "?sort=1", "/", *links])
            request.reply(200, page.encode(), {"Content-Type": "text/html"})


class WebDav(Server):
    """Makes no index pages and no folders unasked. A GET of a folder is answered with `refusal`."""

    def __init__(self, refusal):
        super().__init__()
        self.refusal, self.files, self.folders = refusal, {}, {PurePosixPath("/")}

    def describe(self, path):
        is_folder = path in self.folders
        href = urllib.parse.quote(str(path)) + "/" * is_folder
        kind = f"<d:prop><d:resourcetype>{'<d:collection/>' * is_folder}</d:resourcetype></d:prop>"
        return f"<d:response><d:href>{href}</d:href><d:propstat>{kind}</d:propstat></d:response>"

    def answer(self, request):
        path, known = PurePosixPath(request.name), self.folders | self.files.keys()
        if request.command in ("PUT", "MKCOL") and path.parent not in self.folders:
            request.reply(409)
        elif request.command == "PUT":
            self.files[path] = request.body
            request.reply(201)
        elif request.command == "MKCOL":
            self.folders.add(path)
            request.reply(405 if path in known else 201)
        elif path not in known:
            request.reply(404)
        elif request.command == "PROPFIND":
            below = [each for each in known if each.parent == path] * int(request.headers["Depth"])
            listed = "".join(map(self.describe, [path, *below]))
            request.reply(207, f'<d:multistatus xmlns:d="DAV:">{listed}</d:multistatus>'.encode())
        elif path in self.files:
            request.reply(200, self.files[path])
        else:
            request.reply(*self.refusal)


def submit(cluster, *arguments, status=0):
    """Waits for the job. Returns its log, or the reason why it failed."""
    number = cluster.run("submit", *arguments).stdout.strip()
    cluster.run("wait", number, status=status)
    return cluster.ask("status", number)["reason"] if status else cluster.run("logs", number).stdout


def list_input(cluster, url):
    """The URLs of an input's files, as a task is given them."""
    listed = cluster.job.folder / "listed"
    submit(cluster, f"--input={url}#in", "--input-mode=list", "--", "cp", "in", listed)
    return listed.read_text().splitlines()
