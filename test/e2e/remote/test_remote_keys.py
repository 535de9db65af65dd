"""Where S3's keys and address come from. Both the store and the token service are on loopback."""

import datetime
import json
import re
import time
import urllib.parse

import pytest
from minio import KEY_ID, SECRET, running_minio
from stores import Server, isolate, submit

BASE = "[profile base]\naws_access_key_id = base-key\naws_secret_access_key = base-secret\n"
ROLE = "[default]\nrole_arn = arn:aws:iam::1:role/a\n"


def signer(headers):
    found = re.search("Credential=([^/]*)/", headers["Authorization"] or "")
    return found and found[1]


def error(code, message=""):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def in_seconds(seconds, zone=datetime.UTC):
    return (datetime.datetime.now(zone) + datetime.timedelta(seconds=seconds)).isoformat()


class Tokens(Server):
    """Gives out key-1, key-2 and so on, unless `refusals` has an answer for that request."""

    def __init__(self):
        super().__init__()
        self.asked, self.refusals, self.lifetime_s = [], {}, 3600

    def answer(self, request):
        form = dict(urllib.parse.parse_qsl(request.body.decode()))
        self.asked.append((signer(request.headers), request.headers["x-amz-security-token"], form))
        number = len(self.asked)
        fields = {"AccessKeyId": f"key-{number}", "SecretAccessKey": "secret"}
        fields |= {"SessionToken": f"token-{number}", "Expiration": in_seconds(self.lifetime_s)}
        keys = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        request.reply(
            *self.refusals.get(number, (200, f"<Credentials>{keys}</Credentials>".encode()))
        )


class Store(Server):
    """Takes any upload, unless its key is in `expired`."""

    def __init__(self):
        super().__init__()
        self.expired, self.on_request = set(), lambda: None

    def answer(self, request):
        self.on_request()
        if signer(request.headers) in self.expired:
            request.reply(400, error("ExpiredToken"))
        else:
            request.reply(200, b"<Result><UploadId>1</UploadId></Result>")

    def signers(self):
        return list(dict.fromkeys(signer(headers) for *_, headers in self.requests))


class User:
    def __init__(self, monsoon, store, tokens):
        self.monsoon, self.store, self.tokens = monsoon, store, tokens
        monsoon.write(
            "net",
            'layer { name: "x" type: "DummyData" top: ["x", "y"] '
            "dummy_data_param { shape { dim: 1 } } }",
        )

    def upload(self, config, status=0):
        """Makes several requests from one process. Returns what it said."""
        self.store.requests.clear()
        self.tokens.asked.clear()
        self.monsoon.write("home/.aws/config", config)
        flags = ["--model=net", "--blobs=x,y", "--iterations=1", "--output=s3://bucket/out"]
        return self.monsoon.run("features", *flags, "--device=cpu", status=status).stderr


@pytest.fixture
def user(monsoon, monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("MONSOON_STORE_RETRIES", "1")
    with Store() as store, Tokens() as tokens:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", store.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", tokens.url)
        yield User(monsoon, store, tokens)


def test_a_chain_of_roles_is_assumed_once(user):
    middle = "[profile middle]\nrole_arn = first\nsource_profile = base\n"
    options = "external_id = a&b\nrole_session_name = me\nduration_seconds = 900\n"
    user.upload(f"{BASE}{middle}{ROLE}source_profile = middle\n{options}")
    first, second = user.tokens.asked
    assert (first[0], first[2]["RoleArn"]) == ("base-key", "first")
    assert second[:2] == ("key-1", "token-1")
    assert second[2] == {
        "Action": "AssumeRole",
        "Version": "2011-06-15",
        "RoleArn": "arn:aws:iam::1:role/a",
        "RoleSessionName": "me",
        "DurationSeconds": "900",
        "ExternalId": "a&b",
    }
    assert user.store.signers() == ["key-2"]
    assert {headers["x-amz-security-token"] for *_, headers in user.store.requests} == {"token-2"}


def test_a_web_identity_is_read_again_when_the_store_calls_its_keys_expired(user, monkeypatch):
    token = user.monsoon.write("token", "first-identity\n")
    user.upload(f"{ROLE}web_identity_token_file = {token}\n")
    assert user.store.signers() == ["key-1"]

    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
    monkeypatch.setenv("AWS_ROLE_ARN", "pod")
    user.store.expired = {"key-1"}
    user.store.on_request = lambda: token.write_text("second-identity")
    user.upload("")
    sent = [(key, form["RoleArn"], form["WebIdentityToken"]) for key, _, form in user.tokens.asked]
    assert sent == [(None, "pod", "first-identity"), (None, "pod", "second-identity")]
    assert user.store.signers() == ["key-1", "key-2"]

    user.tokens.refusals = {1: (400, error("InvalidIdentityToken", "second-identity is old"))}
    assert "role pod: InvalidIdentityToken: *** is old" in user.upload("", status=1)


def test_keys_are_renewed_before_they_expire(user):
    user.tokens.lifetime_s = 3
    pauses = [2.1]
    user.store.on_request = lambda: pauses and time.sleep(pauses.pop())
    user.tokens.refusals = {1: (400, error("Throttling"))}
    user.upload(f"{BASE}{ROLE}source_profile = base\n")
    assert user.store.signers()[:2] == ["key-2", "key-3"]


def test_a_credential_process_is_run_once_for_as_long_as_its_keys_last(user):
    config = '[default]\ncredential_process = "./my tool" "a b"\n'
    user.monsoon.write("my tool", '#!/bin/sh\necho "$1" >> runs; cat keys').chmod(0o755)
    keys = {"Version": 1, "AccessKeyId": "own-key", "SecretAccessKey": "own-secret"}
    west, east = (datetime.timezone(datetime.timedelta(hours=hours)) for hours in (-5, 5))
    for expiry, lasts in [
        (None, True),
        (in_seconds(3600, west), True),
        (in_seconds(0, east), False),
    ]:
        user.monsoon.write("keys", json.dumps(keys | {"Expiration": expiry}))
        runs = user.monsoon.write("runs", "")
        user.upload(config)
        assert user.store.signers() == ["own-key"]
        assert (runs.read_text() == "a b\n") == lasts

    user.monsoon.write("keys", "own-secret")
    said = user.upload(config, status=1)
    assert "must print JSON" in said
    assert "own-secret" not in said


def test_a_workers_task_runs_the_credential_process_too(user, cluster):
    keys = json.dumps({"Version": 1, "AccessKeyId": "own-key", "SecretAccessKey": "own-secret"})
    config = user.monsoon.write("config", f"[default]\ncredential_process = echo '{keys}'\n")
    cluster.start(servers=0)
    flags = [f"--env=AWS_CONFIG_FILE={config}", "--output=s3://bucket/out", "--", "touch", "a"]
    submit(cluster, *flags)
    assert user.store.signers() == ["own-key"]
    assert user.store.requests[-1][:2] == ("PUT", "/bucket/out/a")
    config.write_text("[default]\ncredential_process = echo log in first >&2; exit 1\n")
    assert "log in first" in submit(cluster, *flags, status=1)


def test_a_profile_that_cannot_be_used_says_why_and_nothing_is_sent(user):
    loop = "[profile b]\nrole_arn = b\nsource_profile = default\n"
    for config, cause in [
        (f"{ROLE}credential_source = Ec2InstanceMetadata\n", "never asks"),
        (f"{ROLE}credential_source = Environment\n", "that gives keys"),
        (f"{ROLE}source_profile = absent\n", "that gives keys"),
        (f"{ROLE}source_profile = b\n{loop}", "circle"),
        (f"{BASE}{ROLE}source_profile = base\nmfa_serial = 1\n", "MFA"),
        ("[default]\nsso_session = work\n", "credential_process"),
        ("[default]\ncredential_process = echo log in first >&2; exit 1\n", "log in first"),
        ("[default]\ncredential_process = yes\n", "printed more than"),
    ]:
        assert cause in user.upload(config, status=1)
        assert user.store.requests == user.tokens.asked == []


def test_addresses_come_from_the_services_section(user, monkeypatch):
    for suffix in ("", "_S3", "_STS"):
        monkeypatch.delenv(f"AWS_ENDPOINT_URL{suffix}")
    port = user.store.server_port
    # The profile's own endpoint_url is no address, so that no mistake can lead to Amazon's.
    profile = f"{BASE}{ROLE}source_profile = base\nendpoint_url = unset\nservices = ours\n"
    services = f"""[services ours]
sts =
  endpoint_url = {user.tokens.url}
s3 =
  endpoint_url = http://localhost:{port}/
"""
    for style, host, path in [
        ("path", "localhost", "/bucket"),
        ("virtual", "bucket.localhost", ""),
    ]:
        user.upload(f"{profile}s3 =\n  addressing_style = {style}\n{services}")
        _, name, _, headers = user.store.requests[-1]
        assert (headers["Host"], name) == (f"{host}:{port}", f"{path}/out/y.npy")
        assert user.store.signers() == ["key-1"]
    assert "[services ours], which no file has" in user.upload(profile, status=1)


@pytest.mark.slow
def test_a_real_minio_gives_a_roles_keys(cluster, monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    with running_minio(tmp_path) as minio:
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
        keys = f"aws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
        cluster.monsoon.write("home/.aws/config", f"{ROLE}source_profile = default\n{keys}")
        minio.put("bucket")
        cluster.start(servers=0)
        submit(cluster, "--output=s3://bucket/out", "--", "sh", "-c", "echo made > a")
        assert "made" in submit(cluster, "--input=s3://bucket/out", "--", "cat", "out/a")
