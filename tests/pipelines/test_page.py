"""report.html in a real browser."""

import base64
import io
import json
import os
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

import pipelines
from pipelines.report.terminal import show
from tests.pipelines.project import Project, write_pictures
from tests.pipelines.test_metrics import DATA, detector
from tests.targets.kit.boards import FakeBoard

GREEN = "rgb(23, 112, 63)"
HOSTILE = "<img src=x onerror=document.title='owned'>"

# Runs in a page of its own around the report, which allows no script.
PROBE = """<iframe src="out/report.html" width="%d" height="900"></iframe><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(details => details.open = true);
  const size = element => element.getBoundingClientRect();
  document.body.textContent = encodeURIComponent(JSON.stringify({
    title: page.title, text: page.body.innerText,
    images: all("img").map(image => ({src: image.src, alt: image.alt, ...size(image).toJSON()})),
    answers: all("#verdicts b").map(b => [b.textContent, getComputedStyle(b).color, size(b).bottom]),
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


def in_chromium(project, tmp_path, width):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium on PATH")
    probe = project.folder / f"probe{width}.html"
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
    return json.loads(unquote(dom.partition("<body>")[2].partition("</body>")[0]))


@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_in_chromium(night, tmp_path, width):
    page = in_chromium(night, tmp_path, width)
    assert [words for words, _, _ in page["answers"]] == ["No.", "Not yet.", "Not yet.", "Yes."]
    assert [words for words, colour, _ in page["answers"] if colour == GREEN] == ["Yes."]
    assert max(bottom for _, _, bottom in page["answers"]) < 900
    assert page["title"] == "enginery: failed" and HOSTILE in page["text"]
    assert all(image["src"].startswith("data:image/jpeg") for image in page["images"])
    assert page["sections"] == ["Can I ship this?", "Failures", "Changes", "tiny", "hostile"]
    assert (page["loaded"], page["dead"]) == (0, 0) and page["overflow"] <= 0
    plots = dict(page["plots"])
    assert set(plots) == {"Accuracy against latency", "INT8 error by layer", "Activation ranges"}
    assert all(plots.values())
    for words in (
        "ExportOnnx failed for hostile",
        "Fix:",
        "never run on a device",
        "not\u00a0run",
        "matches",
        "PlanPrecision",
    ):
        assert words in page["text"]


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))), int)


def test_a_build_that_loses_shows_where_and_a_release_leaves_the_photos_out(tmp_path, capsys):
    lifted = {"sqnr_db": 0, "matched_detections": 0}
    project = detector(tmp_path / "p", offset=3000, precision="fp16", accuracy=lifted, calibration=DATA)
    project.settings["models"]["squares"]["validation"] = {"data": "set/images/val"}
    project.settings["models"]["squares"]["labels"] = ["red", HOSTILE]
    show(project.save().built())
    last = capsys.readouterr().out.partition("Can I ship this?")[2]
    assert "squares/desktop-fp16: Not yet. Its kit has not been run. It keeps" in last and "mAP" in last
    assert project.report()["builds"][0]["verdict"]["answer"] == "unproven"

    page = in_chromium(project, tmp_path, 1200)
    assert page["loaded"] == 0 and page["overflow"] <= 0 and HOSTILE in page["text"]
    assert "The classes that lose most in FP16" in page["text"]
    fed = [pixels(image) for image in page["images"] if image["alt"].startswith("Calibration")]
    # The photos are twice as wide as high, so the model sees them between bars.
    assert len(fed) == 8 and all(each[:30].max() < 12 and each[40:120].max() > 200 for each in fed)
    source, build = page["images"][8:10]
    assert source["top"] == build["top"] and source["right"] <= build["left"]
    assert np.abs(pixels(source) - pixels(build)).max() > 100

    assert pipelines.run_release("1", project.request(), allow_incomplete=True).ok
    assert "data:image" not in (project.out / "report.html").read_text()
