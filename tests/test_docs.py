"""The manual's examples, run as a reader would: a page at a time, from top to bottom."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from qiskit_qnn.backends.config import load_config
from qiskit_qnn.cli import main
from tests.cli.conftest import birds  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
OTHERS = ["CHANGELOG.md", "docs/contributing/*.md", "benchmarks/*.md", "notebooks/*.ipynb"]
WITH_LINKS = PAGES + sorted(path for pattern in OTHERS for path in ROOT.glob(pattern))


def blocks(page, language):
    found = re.findall(
        rf"(<!-- not run -->\n)?```{language}\n(.*?)```", page.read_text("utf-8"), re.S
    )
    return [code for skipped, code in found if not skipped]


@pytest.mark.slow
@every_page
def test_examples_run(page, birds, capsys):  # noqa: F811
    namespace = {}
    for code in blocks(page, "python"):
        if "import torch" in code:
            pytest.importorskip("torch")
        exec(compile(code, str(page), "exec"), namespace)
    birds.drop(columns="species").to_csv("new.csv", index=False)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("qiskit-qnn ") and "RUN_ID" not in line:
            assert main(shlex.split(line, comments=True)[1:]) == 0, capsys.readouterr().err


@every_page
def test_configurations_are_valid(page):
    for text in blocks(page, "toml"):
        Path("backends.toml").write_text(text)
        assert tomllib.loads(text)["backends"].keys() <= load_config().entries.keys()


@pytest.mark.parametrize("page", WITH_LINKS, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#\[]*)(?:#([^)]*))?\)", page.read_text("utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
