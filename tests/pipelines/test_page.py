"""report.html in a real browser."""

import json
import os
import shutil
import subprocess
from urllib.parse import unquote

import pytest

import pipelines
from tests.pipelines.project import Project, write_pictures
from tests.targets.kit.boards import FakeBoard

HOSTILE = "<img src=x onerror=document.title='owned'>"

# Runs in a page of its own around the report, which allows no script.
PROBE = """<iframe src="out/report.html" width="%d" height="900"></iframe><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(details => details.open = true);
  const size = element => element.getBoundingClientRect();
  document.body.textContent = encodeURIComponent(JSON.stringify({
    title: page.title, text: page.body.innerText, images: page.images.length,
    sections: all("h2").map(heading => heading.textContent),
    loaded: frames[0].performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    dead: all("a[href^='#']").filter(a => !page.getElementById(decodeURIComponent(a.hash.slice(1)))).length,
    plots: all("svg").map(svg => [svg.ariaLabel, [...svg.querySelectorAll("rect, circle")].filter(
      mark => size(mark).height > 0 && size(mark).top >= size(svg).top && size(mark).right <= size(svg).right
    ).length]),
  }));
}</script>"""


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """One of the targets is a fake GPU, so that there is a latency to plot."""
    folder = tmp_path_factory.mktemp("night")
    project = Project(folder).add(precision=["fp32", "int8"], validation={"data": "others"})
    write_pictures(folder / "others", 16, first_seed=100)
    project.target(
        "board",
        tensorrt="8.5",
        python=str(FakeBoard(tmp_path_factory.mktemp("board"), "8.5").python),
        precision="fp32",
    )
    project.add("hostile", seed=1, outputs=HOSTILE, targets="desktop")
    report = pipelines.run_nightly(project.request())
    assert [build.status for build in report.builds] == ["built", "built", "built", "failed"]
    return project


@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_in_chromium(night, tmp_path, width):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium on PATH")
    probe = night.folder / f"probe{width}.html"
    probe.write_text(PROBE % width)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", probe.as_uri()], capture_output=True, text=True, timeout=300
    ).stdout
    page = json.loads(unquote(dom.partition("<body>")[2].partition("</body>")[0]))

    assert page["title"] == "enginery: failed" and HOSTILE in page["text"] and page["images"] == 0
    assert page["sections"] == ["Failures", "Changes", "Builds", "tiny", "hostile"]
    assert (page["loaded"], page["dead"]) == (0, 0) and page["overflow"] <= 0
    plots = dict(page["plots"])
    assert set(plots) == {"Accuracy against latency", "INT8 error by layer", "Activation ranges"}
    assert all(plots.values())
    for words in ("Fix:", "never run on a device", "not\u00a0run", "matches", "PlanPrecision"):
        assert words in page["text"]
