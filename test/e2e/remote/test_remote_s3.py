"""What a sound MinIO cannot show: Amazon's own demands, and a store that misbehaves."""

import base64
import hashlib
import time

import numpy as np
import pytest
from stores import Server, isolate, list_input, submit


class Scripted(Server):
    """Answers with `script(request)`: a status, and perhaps a body and headers; or None."""

    def answer(self, request):
        if reply := self.script(request):
            request.reply(*reply)


@pytest.fixture
def s3(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    with Scripted() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("MONSOON_STORE_RETRIES", "1")
        yield server


def error(status, code, message=""):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def test_requests_are_signed_as_the_profile_says_and_follow_the_region(monsoon, s3, monkeypatch):
    keys = "aws_access_key_id = the-key\naws_secret_access_key = the-secret\n"
    token = 'aws_session_token = "the-token"\n'
    monsoon.write("home/.aws/credentials", f"[work]\n{keys}{token}[default]\nregion = other")
    monsoon.write("home/.aws/config", "[profile work]\n# region = none\nregion = eu-west-1\n")
    monkeypatch.setenv("AWS_PROFILE", "work")

    def script(request):
        if "/eu-north-1/s3/" not in request.headers["Authorization"]:
            return 301, b"", {"x-amz-bucket-region": "eu-north-1"}
        return error(400, "ExpiredToken", "the-token of the-key is old")

    s3.script = script
    line = monsoon.fails("convert", "mean", "s3://bucket/db", "mean")
    assert "ExpiredToken: *** of *** is old" in line
    assert sum("/eu-west-1/" in headers["Authorization"] for *_, headers in s3.requests) == 1
    headers = s3.requests[0][3]
    assert "Credential=the-key/" in headers["Authorization"]
    assert "/eu-west-1/s3/" in headers["Authorization"]
    assert "x-amz-content-sha256;x-amz-date;x-amz-security-token" in headers["Authorization"]
    assert headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
    assert headers["x-amz-security-token"] == "the-token"

    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert '"absent"' in monsoon.fails("convert", "mean", "s3://bucket/db", "mean")


COMPLETED = b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"


class Upload:
    """Sends an array in two parts. `completions` answer the requests to complete it, in turn."""

    def __init__(self, monsoon, s3):
        self.monsoon, self.s3, s3.script = monsoon, s3, self.script
        self.parts, self.faults, self.completions = {}, {}, []
        shape = "input_param { shape { dim: 1 dim: 4200000 } }"
        monsoon.write("net.prototxt", f'layer {{ name: "x" type: "Input" top: "x" {shape} }}')
        np.save(monsoon.folder / "x.npy", np.arange(4_200_000, dtype=np.float32)[None])

    def script(self, request):
        digest = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.command == "PUT" and request.headers["Content-MD5"] != digest:
            return error(400, "InvalidRequest", "Object Lock needs a checksum")
        if not request.query or request.command == "DELETE":
            return (200,)
        if "uploads" in request.query:
            return 200, b"<Result><UploadId>a/b+c</UploadId></Result>"
        assert request.query["uploadId"] == "a/b+c"
        if number := request.query.get("partNumber"):
            self.parts.setdefault(number, []).append(request.body)
            return self.faults.pop(number, (200, b"", {"ETag": f'"{number}"'}))
        completion = self.completions.pop(0)
        return completion(request) if callable(completion) else completion

    def run(self, status=0):
        flags = ["--model=net.prototxt", "--input=x=x.npy", "--blobs=x", "--output=s3://bucket/out"]
        result = self.monsoon.run("features", "--device=cpu", *flags, status=status)
        methods = [method for method, name, *_ in self.s3.requests if name == "/bucket/out/x.npy"]
        assert methods[-1] == ("DELETE" if status else "POST")
        assert not self.completions
        return result.stderr


@pytest.fixture
def upload(monsoon, s3):
    return Upload(monsoon, s3)


def test_a_part_that_fails_or_is_damaged_is_sent_again_alone(upload):
    for fault in (error(503, "SlowDown"), error(400, "BadDigest")):
        upload.parts, upload.faults, upload.completions = {}, {"2": fault}, [(200, COMPLETED)]
        upload.run()
        assert {number: len(tries) for number, tries in upload.parts.items()} == {"1": 1, "2": 2}
        sent = upload.parts["1"][0] + upload.parts["2"][1]
        assert sent.endswith((upload.monsoon.folder / "x.npy").read_bytes()[128:])


@pytest.mark.parametrize("body", [b"", b"  \n", COMPLETED[:-9], error(200, "InternalError")[1]])
def test_an_upload_that_is_not_confirmed_fails_and_its_files_are_kept(upload, body):
    upload.completions = [(200, body)] * 3
    said = upload.run(status=1)
    assert ("InternalError" if b"Error" in body else "empty or cut short") in said
    assert (upload.monsoon.folder / said.split()[-1] / "x.npy").stat().st_size > 16_800_000


def test_an_upload_whose_outcome_is_unknown_is_sent_again(upload):
    upload.completions = [(200, b""), error(404, "NoSuchUpload"), (200, COMPLETED)]
    upload.run()
    assert len(upload.parts["1"]) == 2


@pytest.mark.slow
def test_blanks_keep_a_long_completion_alive(upload, monkeypatch):
    monkeypatch.setenv("MONSOON_STORE_TIMEOUT", "5")

    def trickle(request):
        request.reply(200, headers={"Content-Length": 6 + len(COMPLETED)})
        for _ in range(6):
            time.sleep(1.5)
            request.wfile.write(b" ")
        request.wfile.write(COMPLETED)

    upload.completions = [trickle]
    upload.run()


def test_what_only_marks_a_folder_is_no_file(cluster, s3):
    cluster.start(servers=0)
    keys = dict.fromkeys(["in", "in/", "in/empty", "in/sub", "in/sub_$folder$", "none/"], 0)
    keys |= {"in/sub-1": 1, "in/sub/a": 1, "in_$folder$": 0, "none/a_$folder$": 0}

    def script(request):
        if not request.query:
            size = keys.get(request.name.removeprefix("/bucket/"))
            return (404,) if size is None else (200, bytes(size))
        found = (key for key in keys if key.startswith(request.query["prefix"]))
        page = "".join(f"<Contents><Key>{k}</Key><Size>{keys[k]}</Size></Contents>" for k in found)
        return 200, f"<ListBucketResult>{page}</ListBucketResult>".encode()

    s3.script = script
    files = [f"s3://bucket/in/{name}" for name in ("empty", "sub-1", "sub/a")]
    assert list_input(cluster, "s3://bucket/in") == files
    assert list_input(cluster, files[0]) == files[:1]
    assert "no files" in submit(cluster, "--input=s3://bucket/none", "--", "true", status=1)


def test_a_listing_is_not_trusted(cluster, s3):
    cluster.start(servers=0)
    more = "<IsTruncated>true</IsTruncated><NextContinuationToken>a</NextContinuationToken>"
    for key, rest, cause in [
        ("in/sound", "", None),
        ("in/../../escaped", "", "cannot be a file's name"),
        ("in/sound", more, "does not end"),
        ("in/<", "", "not an S3 listing"),
    ]:
        entry = f"<Contents><Key>{key}</Key><Size>0</Size></Contents>"
        page = f"<ListBucketResult>{entry}{rest}</ListBucketResult>".encode()
        # As under a policy for "in/*", the bare name is denied.
        s3.script = lambda request, page=page: (200, page) if request.query else (403,)
        url = "s3://bucket/in/" if cause else "s3://bucket/in"
        number = cluster.run("submit", f"--input={url}", "--", "ls", "in/sound").stdout.strip()
        cluster.run("wait", number, status=1 if cause else 0)
        assert not cause or cause in cluster.ask("status", number)["reason"]
