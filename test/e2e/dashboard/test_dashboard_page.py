"""The dashboard in headless Chromium, used as a person uses it."""

import sys

import pytest
from web import AWKWARD_NAME, KEPT, Site, admit, chromium, submit_command

pytestmark = pytest.mark.slow

ROWS = "document.querySelectorAll('tbody tr').length"
INJECTED = "document.querySelectorAll('main img, main script').length"


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("browser")


@pytest.fixture(scope="module")
def shared_browser(downloads):
    with chromium(downloads) as browser:
        yield browser


@pytest.fixture
def browser(shared_browser, cluster):
    cluster.start(slots=3)
    shared_browser.complaints()
    yield shared_browser
    shared_browser.open("about:blank")


def curves(title):
    """For each line of that chart, the last iteration that is drawn."""
    canvas = f"document.querySelector('canvas[aria-label^=\"{title}\"]')"
    return f"(Chart.getChart({canvas})?.data.datasets ?? []).map((set) => set.data.at(-1).x)"


def test_a_job_is_watched_saved_downloaded_and_cancelled(cluster, browser, downloads):
    site = Site(cluster.monsoon, cluster.file)
    job = cluster.submit(KEPT, f"--name={AWKWARD_NAME}", "--workers=2", "--set=test_interval=200")
    browser.open(site.link)
    browser.until_shown("2 of 3 slots")
    browser.until_shown("1 shard")
    assert site.token not in browser.evaluate("location.href")

    browser.click("<img src=x")
    browser.until("document.querySelector('canvas')")
    for title, count in [("Loss", 2), ("Accuracy", 1), ("Throughput", 1), ("Staleness", 2)]:
        browser.until(f"{curves(title)}.length === {count}")
    browser.until(f"{curves('Loss')}[0] > {browser.evaluate(curves('Loss'))[0]}")
    for text in (AWKWARD_NAME, "Compute", "ms a step", cluster.ask("nodes")[0]["host"], ": loss "):
        browser.until_shown(text)
    assert browser.evaluate(INJECTED) == 0

    browser.click("Save")
    browser.click(".caffemodel")
    (model,) = cluster.until(lambda: list(downloads.glob("*.caffemodel")), "the download")
    assert model.read_bytes() == site.ask(f"/api/v1/jobs/{job.id}/files/{model.name}").body

    browser.click("Cancel")
    browser.command("/alert/dismiss")
    job.advance()
    browser.click("Cancel")
    browser.command("/alert/accept")
    browser.until("document.querySelector('h1 .badge').innerText === 'cancelled'")
    assert job.status()["state"] == "cancelled"
    assert browser.complaints() == []
    fetched = browser.evaluate("performance.getEntriesByType('resource').map((it) => it.name)")
    assert all(url.startswith(site.url) and site.token not in url for url in fetched)


def test_the_history_is_paged_and_filtered_and_an_outage_is_shown(cluster, browser):
    cluster.workers[0].stop()
    for number in range(53):
        submit_command(cluster, f"--name=run-{number}", "--", "true")
    cluster.run("cancel", 7)
    browser.open(Site(cluster.monsoon, cluster.file).link)
    browser.until_shown("dead")
    browser.click("Jobs")
    browser.until(f"{ROWS} === 50")
    browser.click("Older")
    browser.until(f"{ROWS} === 3")
    browser.type("Name", "run-4")
    browser.until(f"{ROWS} === 11")
    browser.click("cancelled")
    browser.until_shown("No job matches")
    assert browser.complaints() == []

    cluster.scheduler.stop()
    browser.until_shown("No answer from the scheduler")
    cluster.scheduler.start()
    browser.until_shown("Live")


def test_a_person_signs_in_and_can_act_on_their_own_job_alone(cluster, browser):
    analyst_file = admit(cluster, "analyst")
    analyst = Site(cluster.monsoon, analyst_file)
    script = "import signal, sys; print(sys.argv[1], flush=True); signal.pause()"
    command = ["--", sys.executable, "-c", script, AWKWARD_NAME]
    own, other = (
        submit_command(cluster, *command, file=analyst_file),
        submit_command(cluster, *command),
    )

    browser.open(f"{analyst.url}#/jobs/{own}")
    browser.type("Token", "0123\n")
    browser.until_shown("not of this cluster")
    browser.type("Token", f"{analyst.link}\n")
    log = browser.until("document.querySelector('.log')?.innerText.match(/<img.*/)")
    assert log == [AWKWARD_NAME]
    assert browser.evaluate(INJECTED) == 0
    browser.until("document.getElementById('cancel')?.disabled === false")

    browser.open(f"{analyst.url}#/jobs/{other}")
    browser.until_shown("and the operator can read it")
    browser.until("document.getElementById('cancel')?.disabled")
    cluster.run("credentials", "revoke", "analyst")
    browser.until_shown("revoked")
