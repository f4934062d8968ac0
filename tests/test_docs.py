"""Runs what the docs tell users to run, and checks the configs and links in them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pipelines.config.load import load_config
from pipelines.request import EXAMPLE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "CHANGELOG.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    return [
        line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")
    ]


def configs(page):
    return [block for block in blocks(page, "yaml") if block.startswith(("models:", "targets:"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=name_of)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """One cache for all pages, so that the example is built once."""
    inherited = {name: value for name, value in os.environ.items() if name != "ENGINERY_STORE"}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return inherited | {"PATH": path, "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}


def succeed(command, folder, environment):
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"


@pages_with(commands)
def test_commands(page, tmp_path, environment):
    for command in commands(page):
        succeed(["bash", "-o", "pipefail", "-c", command], tmp_path, environment)


@pages_with(configs)
def test_configs(page, tmp_path):
    for text in configs(page):
        (tmp_path / "page.yaml").write_text(text)
        assert load_config(tmp_path / "page.yaml").targets


def test_the_api_examples(tmp_path, environment):
    for source in blocks(ROOT / "docs/api.md", "python"):
        succeed([sys.executable, "-c", source], tmp_path, environment)
    assert (tmp_path / "out/shapes/desktop-fp32/model.engine").exists() and (
        tmp_path / "by-hand/clean.onnx"
    ).exists()


def test_the_cron_and_github_examples(tmp_path, environment):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/a.yaml").write_text(
        yaml.safe_dump({"models": {"a": {"source": str(EXAMPLE.with_name("shapes.onnx"))}}})
    )
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/bin").symlink_to(Path(sys.executable).parent)
    (line,) = blocks(ROOT / "docs/guides/nightly.md", "cron")
    succeed(["sh", "-c", line.split(None, 5)[5].replace("/srv/models", str(tmp_path))], tmp_path, environment)
    assert "model.engine" in (tmp_path / "nightly.log").read_text()

    shutil.rmtree(tmp_path / "out")
    for step in yaml.safe_load((ROOT / "docs/examples/nightly.yml").read_text())["jobs"]["nightly"]["steps"]:
        if "enginery" in step.get("run", ""):
            succeed(["bash", "-ec", step["run"]], tmp_path, environment | {"GITHUB_STEP_SUMMARY": "page.md"})
    assert "a/desktop-fp32" in (tmp_path / "page.md").read_text()


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    dead = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{name_of(page)}: {name}#{anchor}")
    assert not dead
    assert [page for page in PAGES[1:] if f"({name_of(page)})" not in PAGES[0].read_text()] == []
