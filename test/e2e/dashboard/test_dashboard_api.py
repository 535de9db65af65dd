"""The scheduler's JSON API and metrics, and who may use them."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from urllib.parse import quote, urlsplit

import pytest
from harness import ROOT
from web import AWKWARD_NAME, KEPT, Site, admit, exchange, submit_command

GIB = 1 << 30


@pytest.fixture
def site(cluster):
    cluster.start(slots=2)
    return Site(cluster.monsoon, cluster.file)


def metrics(site):
    response = site.ask("/metrics")
    assert response.status == 200
    lines = [line for line in response.body.decode().split("\n") if line[:1] not in ("", "#")]
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}


def test_a_job_s_chart_is_its_course_and_outlasts_it_and_the_scheduler(cluster, site):
    job = cluster.submit(KEPT, "--max-iter=60", "--workers=2", "--set=test_interval=20")
    cluster.run("wait", job.id)
    chart = site.until(f"jobs/{job.id}/chart", lambda it: len(it["tests"]) == 3, "the last test")
    points = chart["points"]
    assert sum(point["steps"] for point in points) == 60
    assert sum(rank["steps"] for rank in chart["ranks"]) == 60
    assert points[-1]["iteration"] == 59
    assert points[-1]["loss"] < points[0]["loss"]
    assert all(point["learning_rate"] == pytest.approx(0.01) for point in points)
    assert all(rank["compute_ms"] > 0 and rank["network_ms"] > 0 for rank in chart["ranks"])
    assert [test["iteration"] for test in chart["tests"]] == [20, 40, 60]

    summary = json.loads(site.ask(f"/api/v1/jobs/{job.id}/files/summary.json").body)
    assert chart["tests"][-1]["scores"] == pytest.approx(summary["test"])
    assert any(point["staleness_max"] for point in points) == (summary["staleness"]["max"] > 0)
    status = cluster.ask("status", job.id)
    assert site.api(f"jobs/{job.id}") == status | {"is_yours": True, "is_saving": False}

    cluster.scheduler.stop(signal.SIGTERM)
    cluster.scheduler.start()
    assert Site(cluster.monsoon, cluster.file).link == site.link
    assert site.api(f"jobs/{job.id}/chart") == chart
    assert site.token not in cluster.scheduler.log()

    cluster.scheduler.command.append("--history=1")
    cluster.scheduler.restart()
    cluster.run("cancel", submit_command(cluster, "--", "sleep", "600"))
    charts = cluster.scheduler.state / "charts"
    cluster.until(
        lambda: not (charts / f"job-{job.id}").exists(), "the chart to leave with its job"
    )


def test_a_running_job_is_saved_and_cancelled_and_its_chart_survives_a_crash(cluster, site):
    job = cluster.submit(KEPT)
    path = f"jobs/{job.id}"
    job.advance()
    site.api(f"{path}/save", "POST")
    site.until(path, lambda it: not it["is_saving"], "the save")
    outputs = site.until(f"{path}/files", lambda it: it["snapshots"], "the snapshot to be listed")
    name = f"small_iter_{outputs['snapshots'][0]['iteration']}.caffemodel"
    model = site.ask(f"/api/v1/{path}/files/{name}").body
    link = site.api(f"{path}/links/{name}", "POST")["url"]
    assert exchange(site.address, "GET", link).body == model
    assert exchange(site.address, "GET", link[:-1] + "x").status == 404
    assert site.api(path)["state"] == "running"

    cluster.until((cluster.scheduler.state / "charts" / f"job-{job.id}").exists, "the chart's file")
    cluster.scheduler.stop()
    crashed_ms = time.time() * 1000
    cluster.scheduler.start()
    reached = job.advance()["iteration"]
    chart = site.until(f"{path}/chart", lambda it: it["points"][-1]["iteration"] > reached, "more")
    assert chart["points"][0]["time_ms"] < crashed_ms
    found = metrics(site)
    assert found[f'monsoon_job_iteration{{job_id="{job.id}"}}'] > reached
    assert found['monsoon_jobs{state="running"}'] == 1

    site.api(f"{path}/cancel", "POST")
    site.until(path, lambda it: it["state"] == "cancelled", "its last weights to be kept")
    assert "ended" in site.api(f"{path}/save", "POST", status=409)["error"]
    iteration = outputs["snapshots"][0]["iteration"]
    assert model == cluster.job.trained_bytes(f"--max-iter={iteration}", output="calm")


def test_the_history_is_paged_and_filtered(cluster):
    cluster.start(servers=0, workers=0)
    site = Site(cluster.monsoon, cluster.file)
    ids = [
        submit_command(cluster, f"--name={name}", "--", "true") for name in ("ab", "ac", "b", "ad")
    ]
    site.api(f"jobs/{ids[1]}/cancel", "POST")

    def listed(query):
        return [job["id"] for job in site.api(f"jobs?{query}")["jobs"]]

    page = site.api("jobs?limit=3")
    assert (len(page["jobs"]), page["older"], page["next_before"]) == (3, 1, ids[1])
    assert page["counts"] == {
        "queued": 3,
        "running": 0,
        "succeeded": 0,
        "failed": 0,
        "cancelled": 1,
    }
    assert listed(f"before={page['next_before']}") == [ids[0]]
    assert listed("name=a&state=queued") == [ids[3], ids[0]]
    assert listed("state=failed,cancelled,failed") == [ids[1]]
    assert listed("user=nobody") == listed("queue=none") == []
    for query, cause in [("state=lost", "lost"), ("limit=0", "limit"), ("before=-1", "before")]:
        assert cause in site.api(f"jobs?{query}", status=400)["error"]
    for path in (
        "jobs/99",
        "jobs/99/chart",
        "jobs/99/log",
        "jobs/x",
        f"jobs/{'9' * 30}",
        "jobs/1/",
    ):
        site.api(path, status=404)
    site.api(f"jobs/{ids[0]}/cancel", status=405)
    assert listed("state=cancelled") == [ids[1]]


def test_nothing_is_given_or_done_without_the_token_or_for_another_site(cluster):
    cluster.start("--http-names=monsoon.test,other.test", servers=0, workers=0)
    site = Site(cluster.monsoon, cluster.file)
    job = submit_command(cluster, "--name=confidential", "--", "true")
    reads = ["me", "nodes", "queues", "jobs", f"jobs/{job}"]
    reads += [f"jobs/{job}/{part}" for part in ("chart", "log", "files", "files/a")]
    requests = [("GET", path) for path in ("/", "/metrics", *(f"/api/v1/{it}" for it in reads))]
    requests += [("POST", f"/api/v1/jobs/{job}/{act}") for act in ("save", "cancel", "links/a")]
    near_miss = site.token[:-1] + ("1" if site.token[-1] == "0" else "0")
    refusals = [({"Authorization": None, "Cookie": f"token={site.token}"}, 401)]
    refusals += [({"Authorization": f"Bearer {it}"}, 401) for it in ("", site.token[:8], near_miss)]
    refusals += [({"Origin": it}, 403) for it in ("http://evil.test", "null", "http://127.0.0.1:1")]
    refusals += [({"Host": it}, 403) for it in ("evil.test", "localhost.evil.test", "test")]
    for method, path in requests:
        for headers, status in refusals:
            response = site.ask(path, method, **headers)
            assert response.status == status, (path, headers)
            assert b"confidential" not in response.body
    assert site.api(f"jobs/{job}")["state"] == "queued"

    for host in ("localhost:1", "Other.Test", "[::1]:80"):
        assert site.ask("/api/v1/jobs", Host=host, Origin=f"https://{host}").status == 200
    page = exchange(site.address, "GET", f"/?token={site.token}")
    assert page.status == 200
    assert page.headers["Referrer-Policy"] == "no-referrer"
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "Set-Cookie" not in page.headers


def test_people_see_the_cluster_but_read_and_act_on_their_own_jobs_only(cluster, site):
    owner_file, other_file = admit(cluster, "analyst"), admit(cluster, "tester")
    owner, other = Site(cluster.monsoon, owner_file), Site(cluster.monsoon, other_file)
    script = "print('private', flush=True); import signal; signal.pause()"
    path = "jobs/" + submit_command(cluster, "--", sys.executable, "-c", script, file=owner_file)
    owner.until(f"{path}/log", lambda it: "private" in [line["text"] for line in it["lines"]], "it")
    assert [it.api("me")["user"] for it in (owner, other, site)] == ["analyst", "tester", None]
    assert [it.api(path)["is_yours"] for it in (owner, other, site)] == [True, False, True]
    assert len(other.api("nodes")) == 3
    for part in ("log", "files", "files/a"):
        assert "analyst" in other.api(f"{path}/{part}", status=403)["error"]
    for act in ("save", "cancel", "links/a"):
        other.api(f"{path}/{act}", "POST", status=403)
    assert owner.api(path)["state"] == "running"
    assert owner.api(f"{path}/cancel", "POST")["state"] == "cancelled"

    cluster.run("credentials", "revoke", "analyst")
    assert "revoked" in owner.api("jobs", status=401)["error"]
    other.api("jobs")


def test_a_stalled_download_holds_up_nobody_and_goes_on_afterwards(cluster, site):
    name, size = 'a "b"; é.bin', 24 << 20
    script = "import os, sys; os.chdir(os.environ['MONSOON_OUTPUT']); "
    script += f"open(sys.argv[1], 'wb').write(bytes(range(256)) * {size // 256})"
    job = submit_command(cluster, "--wait", "--", sys.executable, "-c", script, name)
    address = urlsplit(site.url)
    with contextlib.ExitStack() as stack:
        stalled = [
            stack.enter_context(socket.create_connection((address.hostname, address.port)))
            for _ in range(20)
        ]
        for connection in stalled[1:]:
            connection.sendall(b"GET /api/v1/jo")
        request = f"GET /api/v1/jobs/{job}/files/{quote(name)} HTTP/1.0\r\n"
        stalled[0].sendall(f"{request}Authorization: Bearer {site.token}\r\n\r\n".encode())
        stalled[0].recv(1, socket.MSG_PEEK)

        assert [(it["name"], it["bytes"]) for it in site.api(f"jobs/{job}/files")["files"]] == [
            (name, size)
        ]
        assert cluster.ask("status", job)["state"] == "succeeded"
        head, _, body = stalled[0].makefile("rb").read().partition(b"\r\n\r\n")
    assert f"filename*=UTF-8''{quote(name)}\r\n".encode() in head + b"\r\n"
    assert body == bytes(range(256)) * (size // 256)
    site.api(f"jobs/{job}/files/..%2F..%2Fcluster.json", status=404)


def test_nodes_report_their_host_s_use_and_a_worker_its_gpus(cluster):
    library = cluster.job.folder / "libnvidia-ml.so.1"
    source = ROOT / "test" / "files" / "nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    cluster.start(workers=0)
    cluster.add_worker(prefix=["env", f"LD_LIBRARY_PATH={library.parent}"])
    site = Site(cluster.monsoon, cluster.file)

    def are_measured(nodes):
        usages = [node["usage"] or {} for node in nodes]
        return len(nodes) == 3 and all(usage.get("cpu_busy") is not None for usage in usages)

    nodes = site.until("nodes", are_measured, "every node's use")
    for usage in (node["usage"] for node in nodes):
        assert usage["cores"] == os.cpu_count()
        assert usage["memory_bytes"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
        assert (
            0 < usage["process_memory_bytes"] < usage["memory_used_bytes"] < usage["memory_bytes"]
        )
        assert 0 <= usage["cpu_busy"] <= 1
    memory = {"memory_used_bytes": 20 * GIB, "memory_bytes": 80 * GIB}
    assert site.until("nodes", lambda it: it[-1]["usage"]["gpus"], "the GPUs")[-1]["usage"][
        "gpus"
    ] == [
        {"name": "Stand-in 0", "busy": 0.75, **memory},
        {"name": "Stand-in 1", "busy": None, **memory},
    ]
    assert [value for name, value in metrics(site).items() if "gpu_busy" in name] == [0.75]


def test_a_taken_port_stops_the_scheduler_only_if_it_was_asked_for(cluster):
    cluster.start(servers=0, workers=0)
    before = Site(cluster.monsoon, cluster.file)
    cluster.scheduler.stop()
    with socket.create_server(("127.0.0.1", urlsplit(before.url).port)):
        flags = ["--state=scheduler", f"--http={before.address}"]
        assert f"cannot listen on {before.address}" in cluster.monsoon.fails("scheduler", *flags)
        cluster.scheduler.start()
        assert Site(cluster.monsoon, cluster.file).api("me")["user"] is None

    cluster.scheduler.stop()
    kept = cluster.scheduler.state / "dashboard.json"
    sample = (ROOT / "test" / "files" / "dashboard-v1.json").read_text()
    kept.write_text(sample.replace('"version": 1', '"version": 2'))
    assert "format version 2" in cluster.monsoon.fails("scheduler", "--state=scheduler")
    shutil.copy(ROOT / "test" / "files" / "dashboard-v1.json", kept)
    cluster.scheduler.start()
    assert Site(cluster.monsoon, cluster.file).url.startswith("http://127.0.0.2:")


def test_train_prints_its_dashboard_s_token_to_a_terminal_but_not_to_a_log(job):
    with job.running() as run:
        run.log_path.chmod(0o644)
        found = run.wait_for(
            lambda: re.search(r"Dashboard: (\S+) .*--cluster (.*)\)", run.log()), "it"
        )
        site = Site(job.monsoon, found[2])
        assert site.url == found[1]
        run.wait_for_iteration(100)
        site.until("jobs/1/chart", lambda it: it["points"], "a chart")
        assert site.token not in run.log()

    ours, theirs = pty.openpty()
    with job.running(stderr=theirs), open(ours) as terminal:
        os.close(theirs)
        link = urlsplit(next(line for line in terminal if "Dashboard" in line).split()[-1])
        assert exchange(link.netloc, "GET", f"/?{link.query}").status == 200


@pytest.mark.slow
def test_promtool_accepts_the_metrics(cluster, site):
    job = cluster.submit(f"--name={AWKWARD_NAME}", "--set=test_interval=50")
    site.until(f"jobs/{job.id}/chart", lambda it: it["tests"], "a test")
    site.until("nodes", lambda it: all(node["usage"]["cpu_busy"] is not None for node in it), "use")
    text = site.ask("/metrics").body
    assert b"monsoon_job_test_score{" in text
    check = ["promtool", "check", "metrics"]
    result = subprocess.run(check, input=text, capture_output=True, check=False)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
