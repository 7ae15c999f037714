"""The manual's examples run, and what it links to exists."""

import dataclasses
import inspect
import re

from tests.support import commands, ranks
from tests.support.data import ROOT

# isort: split
import pytest

import megatron_moe_ext as ext
from megatron_moe_ext import launcher
from megatron_moe_ext.compat import layouts, swift
from megatron_moe_ext.config import resolve_config
from megatron_moe_ext.launcher.settings import EngineSettings, Parallel, TrainJob

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
DOCS = ROOT / "docs"


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# A block that does not start with an import is a fragment.
EXAMPLES = {
    f"{page.stem}-{number}": block
    for page in PAGES[1:]
    for number, block in enumerate(blocks(page))
    if block.startswith(("import ", "from "))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    for folder in ("megatron_moe_ext", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    assert ranks.run(1, exec, EXAMPLES[name], {}) == [None]


@pytest.mark.slow
def test_the_integration_example_runs():
    example = ROOT / "examples" / "integration.py"
    out, _ = commands.python(*commands.TORCHRUN, "--nproc-per-node=2", example)
    metrics = {name: float(value) for name, value in re.findall(r"(moe/\w+) +([\d.]+)", out)}
    assert metrics["moe/agreement"] > 0.97
    assert metrics["moe/rank_imbalance"] < metrics["moe/rank_imbalance_unbalanced"]
    assert metrics["moe/proved_fraction"] == 1
    manual = (DOCS / "reference/metrics.md").read_text()
    assert [name for name in metrics if f"`{name}`" not in manual] == []


def test_every_setting_is_documented():
    manual = (DOCS / "reference/settings.md").read_text()
    kinds = (ext.Config, ext.PlacementConfig, TrainJob, Parallel, EngineSettings)
    keys = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    assert [key for key in keys if f"`{key}`" not in manual] == []
    assert resolve_config(ROOT / "configs" / "plugin.yaml").placement.num_ranks == 8


def test_every_public_name_is_on_the_api_page_and_has_a_docstring():
    listed = re.findall(r"^::: (.*)", (DOCS / "reference/api.md").read_text(), re.M)
    bare = []
    for module in (ext, ext.cpu, launcher, layouts, swift):
        for name in module.__all__:
            if inspect.ismodule(item := getattr(module, name)):
                continue
            assert {module.__name__, f"{module.__name__}.{name}"} & set(listed), name
            members = vars(item).items() if inspect.isclass(item) else []
            described = {name: item} | {
                f"{name}.{key}": member
                for key, member in members
                if key[0] != "_" and (callable(member) or inspect.isdatadescriptor(member))
            }
            bare += [key for key, member in described.items() if not inspect.getdoc(member)]
    assert bare == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    """mkdocs checks those of the manual."""
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_has_the_line_of_each_trainers_page():
    rows = re.findall(r"^\| (\[.*\)) \| `(.*?)` \|$", PAGES[0].read_text(), re.M)[:-1]
    pages = [
        (ROOT / page, line) for links, line in rows for page in re.findall(r"\((.*?)\)", links)
    ]
    assert len(pages) == 6
    for page, line in pages:
        assert line in page.read_text()
        assert len(page.read_text().split()) <= 700


def test_the_manual_quotes_real_messages():
    source = " ".join(path.read_text() for path in ROOT.glob("megatron_moe_ext/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # a message that is split over lines
    table = (DOCS / "guide/stops.md").read_text().partition("## Other errors")[2]
    quoted = re.findall(r"^\| `(.*?)` \|", table, re.M)
    assert quoted and [text for text in quoted if text not in source] == []
