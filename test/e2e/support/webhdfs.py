"""A WebHDFS service, written from Hadoop's REST specification and not from Hadoop's code."""

import base64
import contextlib
import ctypes
import itertools
import json
import os
import subprocess
import urllib.parse

from harness import wait_until
from stores import Server, free_port

PREFIX = "/webhdfs/v1"
PAGE = 3
METHODS = {"CREATE": "PUT", "RENAME": "PUT", "DELETE": "DELETE"}


def send_json(request, value, status=200):
    request.reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


def send_exception(request, status, name, message):
    fields = {"exception": name, "javaClassName": f"java.io.{name}", "message": message}
    send_json(request, {"RemoteException": fields}, status)


class DataNode(Server):
    """Holds the file system. Each read is cut after the next of `cuts` bytes."""

    def __init__(self, certificate=None):
        super().__init__(certificate)
        self.files, self.times, self.cuts = {}, {}, []
        self.clock = itertools.count(1_700_000_000_000)

    def write(self, path, data):
        self.files[path], self.times[path] = data, next(self.clock)

    def tree(self, folder):
        found = self.files.items()
        return {path[len(folder) + 1 :]: data for path, data in found if path.startswith(folder)}

    def answer(self, request):
        path = request.name.removeprefix(PREFIX)
        if request.query["op"] == "CREATE":
            self.write(path, request.body)
            request.reply(201, headers={"Location": f"webhdfs://{self.address}/"})
        else:
            data = self.files[path][int(request.query.get("offset", 0)) :]
            request.reply(200, data, cut_at=self.cuts.pop(0) if self.cuts else None)


class NameNode(Server):
    def __init__(self, data, certificate=None):
        super().__init__(certificate)
        self.data = data
        self.is_standby, self.is_old = False, False
        self.token, self.kerberos = None, None
        self.users = set()
        self.dead = []  # addresses of DataNodes that it names first, unless they are excluded

    def identify(self, request):
        """Returns the user, or else answers."""
        header, token = request.headers["Authorization"], request.query.get("delegation")
        if not self.token and not self.kerberos:
            return request.query["user.name"]
        if token is not None and token == self.token:
            return "token holder"
        if token is not None:
            return send_exception(request, 403, "InvalidToken", f"token {token} is not known")
        if header and self.kerberos:
            return self.kerberos.accept(header.removeprefix("Negotiate "))
        return request.reply(401, headers={"WWW-Authenticate": "Negotiate"})

    def answer(self, request):
        if not (user := self.identify(request)):
            return None
        self.users.add(user)
        operation, path = request.query["op"], request.name.removeprefix(PREFIX).rstrip("/")
        if self.is_standby:
            return send_exception(request, 403, "StandbyException", "not in state standby")
        is_known = not (self.is_old and operation == "LISTSTATUS_BATCH")
        if not is_known or request.command != METHODS.get(operation, "GET") or request.body:
            return send_exception(request, 400, "IllegalArgumentException", "Invalid op")
        if path.startswith("/private"):
            return send_exception(request, 403, "AccessControlException", "Permission denied")
        if operation not in ("CREATE", "DELETE") and not self.status(path):
            return send_exception(request, 404, "FileNotFoundException", f"No such file: {path}")
        return getattr(self, operation.lower())(request, path)

    def children(self, path):
        return sorted({name.split("/")[0] for name in self.data.tree(path) if name})

    def status(self, path, suffix=""):
        is_file = path in self.data.files
        if not is_file and not any(each.startswith(f"{path}/") for each in list(self.data.files)):
            return None
        return {
            "pathSuffix": suffix,
            "type": "FILE" if is_file else "DIRECTORY",
            "length": len(self.data.files.get(path, b"")),
            "modificationTime": self.data.times.get(path, 0),
        }

    def statuses(self, path, names):
        return {"FileStatuses": {"FileStatus": [self.status(f"{path}/{n}", n) for n in names]}}

    def getfilestatus(self, request, path):
        send_json(request, {"FileStatus": self.status(path)})

    def liststatus(self, request, path):
        send_json(request, self.statuses(path, self.children(path)))

    def liststatus_batch(self, request, path):
        names = [name for name in self.children(path) if name > request.query.get("startAfter", "")]
        page = {"partialListing": self.statuses(path, names[:PAGE])}
        send_json(request, {"DirectoryListing": page | {"remainingEntries": len(names[PAGE:])}})

    def open(self, request, path):
        query = urllib.parse.urlencode(request.query)
        excluded = request.query.get("excludedatanodes", "").split(",")
        nodes = [f"http://{each}" for each in self.dead if each not in excluded] + [self.data.url]
        location = f"{nodes[0]}{PREFIX}{urllib.parse.quote(path)}?{query}"
        request.reply(307, headers={"Location": location})

    create = open

    def rename(self, request, path):
        target = request.query["destination"]
        overwrites = request.query.get("renameoptions") == "OVERWRITE" and not self.is_old
        is_done = overwrites or target not in self.data.files
        if is_done:
            self.data.write(target, self.data.files.pop(path))
        return request.reply(200) if overwrites else send_json(request, {"boolean": is_done})

    def delete(self, request, path):
        send_json(request, {"boolean": self.data.files.pop(path, None) is not None})


class Gateway(NameNode):
    """Stands before a cluster under a path, and wants a password for the data too."""

    def answer(self, request):
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'me:word').decode()}":
            return request.reply(401)
        if not request.name.startswith("/gateway/"):
            return request.reply(404)
        _, _, service, path = request.name.split("/", 3)
        request.name = f"/{path}"
        return self.data.answer(request) if service == "data" else super().answer(request)


class Buffer(ctypes.Structure):
    _fields_ = (("length", ctypes.c_size_t), ("value", ctypes.c_char_p))


class Kerberos:
    """The accepting side of SPNEGO, through the system's GSSAPI."""

    def __init__(self):
        self.library = ctypes.CDLL("libgssapi_krb5.so.2")

    def accept(self, text):
        token, pointer = base64.b64decode(text), ctypes.byref
        minor, context, name = ctypes.c_uint32(), ctypes.c_void_p(), ctypes.c_void_p()
        start = pointer(minor), pointer(context), None, pointer(Buffer(len(token), token)), None
        results = pointer(name), None, pointer(Buffer()), None, None, None
        assert self.library.gss_accept_sec_context(*start, *results) == 0
        user = Buffer()
        assert self.library.gss_display_name(pointer(minor), name, pointer(user), None) == 0
        return user.value[: user.length].decode()


@contextlib.contextmanager
def realm(folder, monkeypatch):
    """A real KDC. Yields a function that gets a ticket for trainer@TEST."""
    address = f"127.0.0.1:{free_port()}"
    (folder / "krb5.conf").write_text(f"""
[libdefaults]
default_realm = TEST
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
qualify_shortname = ""
[realms]
TEST = {{
  kdc = {address}
  kdc_listen = {address}
  kdc_tcp_listen = {address}
  database_name = {folder}/principals
  key_stash_file = {folder}/stash
}}
""")
    keys = str(folder / "keytab")
    monkeypatch.setenv("KRB5_CONFIG", str(folder / "krb5.conf"))
    monkeypatch.setenv("KRB5_KDC_PROFILE", str(folder / "krb5.conf"))
    monkeypatch.setenv("KRB5_KTNAME", keys)
    monkeypatch.setenv("KRB5RCACHETYPE", "none")

    def run(*command, check=True):
        return subprocess.run(command, capture_output=True, timeout=60, check=check).returncode

    run("kdb5_util", "create", "-s", "-P", os.urandom(8).hex())
    for principal in ("trainer", "HTTP/127.0.0.1"):
        run("kadmin.local", "-p", "admin", "addprinc", "-randkey", principal)
        run("kadmin.local", "-p", "admin", "ktadd", "-k", keys, principal)
    with subprocess.Popen(["krb5kdc", "-n"], stderr=subprocess.DEVNULL) as kdc:
        try:
            yield lambda: wait_until(
                lambda: run("kinit", "-k", "-t", keys, "trainer", check=False) == 0, "a ticket"
            )
        finally:
            kdc.kill()
