"""The page of `--report`, as Chromium shows it. The workers are pretended."""

import json
import shutil

import onnx
import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli import main
from support import stand_ins
from support.graphs import model_of, normal

HOSTILE = '</title><img src=x onerror="document.title=1"><script>document.title=2</script>'
HEADINGS = ["Latency over tuning time", "Failures by cause"]
PER_NETWORK = ["Trials per task", "Roofline", "Kernel timeline", "Kernels"]


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as driver:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield driver.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def report(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = {"w": normal(32, 32) / 4}
    file = model_of("m = MatMul(x, w); y = Softmax(m)", {"x": [4, 32]}, weights=weights)
    file.graph.node[0].name = HOSTILE
    for name in "a", "b":
        onnx.save(file, f"{name}.onnx")

    def opened(line):
        words = [*line.split(), "--device", "cpu", "--report", "out.html", "--json"]
        done = CliRunner().invoke(main.app, ["tune", *words], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        page, fetched, address = browser.new_page(), [], (tmp_path / "out.html").as_uri()
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: fetched.append(message.text))
        page.goto(address)
        assert fetched == [address]
        return page, json.loads(done.stdout)

    return opened


def test_the_page_shows_the_run_and_a_mark_leads_to_its_source(report, monkeypatch):
    stand_ins.pretend_everything(monkeypatch)
    monkeypatch.setattr("ansorlite.cli.tuning._profile", lambda *_: None)
    page, result = report("a.onnx --trials 40")
    assert page.title() == "Tuning a.onnx"
    assert page.locator("h2").all_inner_texts() == HEADINGS + PER_NETWORK
    assert [chart.bounding_box()["height"] > 50 for chart in page.locator("svg").all()] == [
        True
    ] * 3
    rows = page.locator("section:has-text('Trials per task') tr:has(td)").all_inner_texts()
    shown = {cells[0]: int(cells[2]) for cells in (row.split("\t") for row in rows)}
    assert shown == {task["name"]: task["trials"] for task in result["networks"][0]["tasks"]}
    wrong = sum(trial["outcome"] == "wrong" for trial in result["history"])
    assert page.locator("summary b").all_inner_texts() == [f"{wrong} wrong"]
    assert not page.locator("pre[id]").first.is_visible()
    page.locator("section:has-text('Kernel timeline') svg a").first.click()
    source = al.load("a.ansor", device="cpu").sources[0]
    assert page.locator("pre:target").inner_text().split() == source.split()
    assert HOSTILE in page.locator("details[open]").inner_text()
    assert page.locator("img, script").count() == 0


def test_several_networks_and_an_operator_have_pages_too(report, monkeypatch):
    stand_ins.pretend_everything(monkeypatch)
    monkeypatch.setattr("ansorlite.cli.tuning._profile", lambda *_: None)
    page, _ = report("a.onnx b.onnx --trials 4")
    assert page.locator("h2").all_inner_texts() == HEADINGS + 2 * PER_NETWORK
    page, result = report("softmax --shape rows=8 --shape columns=64 --trials 4")
    assert f"{result['latency_us']:.2f}" in page.locator("table").first.inner_text()
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_without_a_gpu_nothing_is_called_measured(report, ray):
    page, _ = report("a.onnx --trials 2")
    text = page.locator("body").text_content()
    assert "prediction" in text
    assert "measured" not in text


def test_the_report_never_takes_the_place_of_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in "--log x --report x", "-o x --report x", "--report missing/x":
        done = CliRunner().invoke(main.app, ["tune", "tiny", *line.split()])
        assert isinstance(done.exception, al.Error)
    assert not list(tmp_path.iterdir())
