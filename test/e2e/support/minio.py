"""A real MinIO on loopback, and a client of its own that shares nothing with monsoon's."""

import contextlib
import datetime
import hashlib
import hmac
import http.client
import os
import subprocess
import urllib.parse

from harness import wait_until
from stores import free_port

KEY_ID, SECRET = "test-key-id", "test/secret+key"


class Minio:
    def __init__(self, address):
        self.address, self.url = address, f"http://{address}"

    def send(self, method, target, body=b""):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            connection.request(method, target, body)
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    def presign(self, method, path, **parameters):
        """The path and query of a request under signature version 4."""
        now = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%SZ")
        scope = f"{now[:8]}/us-east-1/s3/aws4_request"
        parameters |= {
            "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
            "X-Amz-Credential": f"{KEY_ID}/{scope}",
            "X-Amz-Date": now,
            "X-Amz-Expires": "3600",
            "X-Amz-SignedHeaders": "host",
        }
        path = urllib.parse.quote(f"/{path}")
        query = urllib.parse.urlencode(sorted(parameters.items()), quote_via=urllib.parse.quote)
        request = f"{method}\n{path}\n{query}\nhost:{self.address}\n\nhost\nUNSIGNED-PAYLOAD"
        digest = hashlib.sha256(request.encode()).hexdigest()
        signature = f"AWS4{SECRET}".encode()
        for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        return f"{path}?{query}&X-Amz-Signature={signature.hex()}"

    def ask(self, method, path, body=b"", **parameters):
        status, answer, headers = self.send(method, self.presign(method, path, **parameters), body)
        assert status == 200, answer
        return answer, headers

    def put(self, path, body=b""):
        self.ask("PUT", path, body)

    def get(self, path, **parameters):
        return self.ask("GET", path, **parameters)[0]

    def is_ready(self):
        with contextlib.suppress(ConnectionError):
            return self.send("GET", "/minio/health/cluster")[0] == 200
        return False


@contextlib.contextmanager
def running_minio(folder):
    server = Minio(f"127.0.0.1:{free_port()}")
    settings = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off")
    command = ["minio", "server", "--address", server.address, "--certs-dir", "certs", "data"]
    environment = {"PATH": os.environ["PATH"], "MINIO_CI_CD": "on", **settings}
    with subprocess.Popen([*command, "--quiet"], cwd=folder, env=environment) as process:
        try:
            wait_until(server.is_ready, "MinIO", timeout=120)
            yield server
        finally:
            process.kill()
