"""The page in a real browser, driven over the WebDriver protocol."""

import json
import os
import re
import shutil
import subprocess
from http.client import HTTPConnection

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "</script><img src=x onerror=\"document.title='run'\">"

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on PATH")


class Browser:
    def __init__(self, port, profile):
        self._connection, self._base = HTTPConnection("127.0.0.1", port, timeout=60), "/session"
        flags = ["--headless", "--disable-gpu", "--no-first-run", "--window-size=1200,1000", *OFFLINE]
        flags += [
            f"--user-data-dir={profile}",
            *["--no-sandbox"] * (hasattr(os, "geteuid") and not os.geteuid()),
        ]
        wanted = {"goog:chromeOptions": {"binary": CHROMIUM, "args": flags}}
        wanted["goog:loggingPrefs"] = {"browser": "ALL"}
        self._base += "/" + self.call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def call(self, path, method="POST", **body):
        self._connection.request(method, self._base + path, json.dumps(body))
        response = self._connection.getresponse()
        value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    def act(self, selector, action="click", **body):
        (element,) = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/{action}", **body)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.call("/execute/sync", script=script + ".map(e => e.textContent)", args=[selector])


@pytest.fixture
def browser(tmp_path_factory):
    with subprocess.Popen([DRIVER, "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            port = next(m for line in driver.stdout if (m := re.search(r"successfully on port (\d+)", line)))
            opened = Browser(int(port[1]), tmp_path_factory.mktemp("profile"))
            yield opened
            opened.call("", "DELETE")
        finally:
            driver.terminate()


def test_the_page_sorts_filters_and_draws(write, report, browser):
    for name, accuracy, traffic in (("A", 0.9, 9e6), (MARKUP, 0.8, 100e6), ("C", 0.7, 20e6)):
        write(name, 0, [0.1, 0.4, accuracy], {"bytes_up": [0, 1e6, traffic], "bytes_down": [0, 0, 0]})
    write("Bare", 0, [0.1, 0.6], dataset="Toy")
    write("A", 0, [0.5], dataset=MARKUP)
    browser.call("/url", url=(report(only=["page"]).folder / "report.html").as_uri())

    def texts(selector):
        return browser.texts(f"#comparison-2 {selector}")

    def click(selector):
        browser.act(f"#comparison-2 {selector}")

    assert browser.texts("h2") == [f"{MARKUP}, DNN", "Toy, DNN"]
    assert texts("tbody th") == texts(".legend span") == ["A", MARKUP, "C", "Bare"]
    assert texts(".legend output") == ["90.00", "80.00", "70.00", "60.00"] and len(texts(".curve")) == 4

    (chart,) = browser.call("/elements", using="css selector", value="#comparison-2 svg")
    click("[name=bands]")  # Which brings the chart into view.
    move = {"type": "pointerMove", "origin": chart, "x": 20, "y": 0}
    browser.call("/actions", actions=[{"type": "pointer", "id": "mouse", "actions": [move]}])
    assert texts(".legend output") == ["40.00", "40.00", "40.00", "60.00"] and not texts(".band")

    click("[name=table] [value=cost]")
    assert texts("thead button")[-1] == "Traffic, MB"
    click("thead th:last-child button")
    assert texts("tbody th") == [MARKUP, "C", "A", "Bare"]
    click("thead th:last-child button")
    assert texts("tbody th") == ["A", "C", MARKUP, "Bare"]

    click("tbody tr:first-child input")
    click("[name=x] [value=bytes]")
    click("[name=log]")
    assert texts(".legend span") == [MARKUP, "C"] and {"1", "10", "Traffic, MB"} <= set(texts("svg text"))
    browser.act("#comparison-2 [name=filter]", "value", text="bar")
    assert texts("tbody th") == ["Bare"]

    # A script error, or any request, which the page's policy forbids, would be logged.
    assert browser.call("/se/log", type="browser") == [] and not browser.texts("img")
