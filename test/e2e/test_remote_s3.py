"""What a sound MinIO cannot show: Amazon's own demands, and a store that misbehaves."""

import numpy as np
import pytest
from stores import Server, isolate


class Scripted(Server):
    """Answers with `script(request)`: a status, and perhaps a body and headers."""

    def answer(self, request):
        request.reply(*self.script(request))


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
    headers = s3.requests[0][3]
    assert "Credential=the-key/" in headers["Authorization"]
    assert "/eu-west-1/s3/" in headers["Authorization"]
    assert "x-amz-content-sha256;x-amz-date;x-amz-security-token" in headers["Authorization"]
    assert headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
    assert headers["x-amz-security-token"] == "the-token"

    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert '"absent"' in monsoon.fails("convert", "mean", "s3://bucket/db", "mean")


@pytest.mark.parametrize("completes", [True, False])
def test_a_part_is_sent_again_alone_and_a_failed_upload_is_abandoned(monsoon, s3, completes):
    shape = "input_param { shape { dim: 1 dim: 5000000 } }"
    monsoon.write("net.prototxt", f'layer {{ name: "x" type: "Input" top: "x" {shape} }}')
    np.save(monsoon.folder / "x.npy", np.arange(5_000_000, dtype=np.float32)[None])
    parts, faults = {}, {"2": error(503, "SlowDown")}

    def script(request):
        if not request.query:
            return (200,)
        if "uploads" in request.query:
            return 200, b"<Result><UploadId>a/b+c</UploadId></Result>"
        assert request.query["uploadId"] == "a/b+c"
        if number := request.query.get("partNumber"):
            parts.setdefault(number, []).append(request.body)
            return faults.pop(number, (200, b"", {"ETag": f'"{number}"'}))
        return (200, b"<Result/>") if completes else error(200, "InternalError")

    s3.script = script
    flags = ["--model=net.prototxt", "--input=x=x.npy", "--blobs=x", "--output=s3://bucket/out"]
    result = monsoon.run("features", "--device=cpu", *flags, status=0 if completes else 1)
    assert {number: len(tries) for number, tries in parts.items()} == {"1": 1, "2": 2}
    assert (parts["1"][0] + parts["2"][1]).endswith((monsoon.folder / "x.npy").read_bytes()[128:])
    methods = [method for method, name, *_ in s3.requests if name == "/bucket/out/x.npy"]
    assert methods[-1] == ("POST" if completes else "DELETE")
    assert completes or "InternalError" in result.stderr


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
