"""The dashboard's server as a script sees it, and as a person does in headless Chromium."""

import base64
import contextlib
import http.client
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from harness import wait_until

PATIENCE_S = 120
KEPT = "--output=kept"  # by the cluster, since the path is relative
AWKWARD_NAME = r"""<img src=x onerror="document.title='broken'"> \ é"""


def admit(cluster, name):
    """Returns the person's cluster file."""
    path = cluster.job.folder / f"{name}.json"
    cluster.run("credentials", "issue", name, f"--output={path}")
    return path


def submit_command(cluster, *arguments, file=None):
    """Returns the job's id."""
    result = cluster.monsoon.run("submit", f"--cluster={file or cluster.file}", *arguments)
    return result.stdout.strip()


def exchange(address, method, path, headers=(), body=None):
    """The response, with its `body` read."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE_S)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        response.body = response.read()
        return response


class Site:
    """With the token of one cluster file."""

    def __init__(self, monsoon, cluster_file):
        found = json.loads(monsoon.run("dashboard", f"--cluster={cluster_file}", "--json").stdout)
        self.url, self.token, self.link = found["url"], found["token"], found["link"]
        self.address = urlsplit(self.url).netloc

    def ask(self, path, method="GET", **headers):
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        given = {name: value for name, value in headers.items() if value is not None}
        return exchange(self.address, method, path, given)

    def api(self, path, method="GET", status=200):
        def answer():
            response = self.ask(f"/api/v1/{path}", method)
            return response.status != http.HTTPStatus.SERVICE_UNAVAILABLE and response

        response = wait_until(answer, "the scheduler to answer", PATIENCE_S)
        assert response.status == status, response.body
        return json.loads(response.body)

    def until(self, path, condition, what):
        def holds():
            answer = self.api(path)
            return condition(answer) and [answer]

        return wait_until(holds, what, PATIENCE_S)[0]


@contextlib.contextmanager
def serving(command, log_path, port_pattern):
    """Runs a server that picks its own port on loopback, and gives its address."""
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):

        def port():
            assert process.poll() is None, log_path.read_text()
            return re.search(port_pattern, log_path.read_text())

        try:
            yield f"127.0.0.1:{wait_until(port, f'{command[0]} to listen', PATIENCE_S)[1]}"
        finally:
            process.terminate()


class Browser:
    """The few WebDriver commands that the tests need."""

    def __init__(self, address):
        self.address, self.session = address, ""

    def command(self, path, method="POST", **arguments):
        body = json.dumps(arguments) if method == "POST" else None
        response = exchange(self.address, method, f"/session{self.session}{path}", body=body)
        assert response.status == http.HTTPStatus.OK, response.body
        return json.loads(response.body)["value"]

    def open(self, url):
        self.command("/url", url=url)

    def evaluate(self, expression, *arguments):
        return self.command("/execute/sync", script=f"return {expression}", args=arguments)

    def until(self, expression):
        return wait_until(lambda: self.evaluate(expression), expression, PATIENCE_S)

    def until_shown(self, text):
        self.until(f"document.body.innerText.includes({json.dumps(text)})")

    def _find(self, xpath):
        def found():
            return self.command("/elements", using="xpath", value=xpath)

        element = wait_until(found, xpath, PATIENCE_S)[0]
        self.evaluate("arguments[0].scrollIntoView({ block: 'center' })", element)
        return f"/element/{next(iter(element.values()))}"

    def click(self, text):
        xpath = f"//*[self::a or self::button][not(@disabled)][contains(., '{text}')]"
        self.command(f"{self._find(xpath)}/click")

    def type(self, label, text):
        field = self._find(f"//input[@aria-label='{label}']")
        self.command(f"{field}/value", text=text)

    def complaints(self):
        """The console's warnings and errors since the last call."""
        return [entry["message"] for entry in self.command("/se/log", type="browser")]

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.command("/screenshot", "GET")))


@contextlib.contextmanager
def chromium(folder, *flags):
    """It saves downloads in the folder, and can look up no name."""
    options = {
        "args": [
            "--headless",
            "--no-sandbox",  # which cannot start as root
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1280,1000",
            f"--user-data-dir={folder / 'profile'}",
            *flags,
        ],
        "prefs": {"download.default_directory": str(folder)},
    }
    wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "WARNING"}}
    driver = ["chromedriver", "--port=0"]
    with serving(driver, folder / "driver.log", r"successfully on port (\d+)") as address:
        browser = Browser(address)
        session = browser.command("", capabilities={"alwaysMatch": wanted})
        browser.session = f"/{session['sessionId']}"
        try:
            yield browser
        finally:
            browser.command("", "DELETE")
