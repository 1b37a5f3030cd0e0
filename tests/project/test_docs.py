"""The manual: its code runs, its links lead somewhere, and it lists the public names."""

import importlib
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from coco import write_coco
from PIL import Image

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["headrace", "headrace.formats", "headrace.transforms", "headrace.caffe"]

# Each run on a page would start a worker for every CPU, and each worker may import torch.
ONE_CPU = "import os; os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])\n"
# A page may only build a pipeline, so each one that it names is started too.
START_PIPELINES = """
import headrace
for pipe in [value for value in globals().values() if isinstance(value, headrace.Pipeline)]:
    next(iter(pipe))
"""


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs_in_order_and_prints_what_its_comments_say(page, tmp_path):
    code = code_of(page)
    needed = {*re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE), *re.findall(r"\.(torch)\(", code)}
    needed |= {"pycocotools"} if "masks=True" in code else set()
    if missing := [name for name in needed if find_spec(name) is None]:
        pytest.skip(f"it needs {missing}")
    for name in ("cat", "dog"):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(40):
            Image.new("RGB", (64, 48), (index, 100, 200)).save(folder / f"{index}.jpg")
    write_coco(tmp_path / "coco", "train2017")
    (tmp_path / "page.py").write_text(ONE_CPU + code + START_PIPELINES)
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for said in re.findall(r"^\s*print\(.*\)  # (.*)", code, re.MULTILINE):
        assert said in result.stdout.splitlines()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(
        r"\]\((?!http)([^)]+)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    ):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


@pytest.mark.parametrize("name", MODULES)
def test_each_public_name_is_listed(name):
    module, listed = importlib.import_module(name), (ROOT / "docs/api.md").read_text()
    for public in module.__all__:
        assert re.search(rf"[`.]{public}\b", listed), public
