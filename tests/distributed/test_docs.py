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
TRAINERS = ROOT / "docs" / "trainers.md"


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
def test_the_readmes_integration_example_runs():
    example = ROOT / "examples" / "integration.py"
    assert blocks(PAGES[0]) == [example.read_text()]
    out, _ = commands.python(*commands.TORCHRUN, "--nproc-per-node=2", example)
    metrics = {name: float(value) for name, value in re.findall(r"(moe/\w+) +([\d.]+)", out)}
    assert metrics["moe/agreement"] > 0.97
    assert metrics["moe/rank_imbalance"] < metrics["moe/rank_imbalance_unbalanced"]
    manual = (ROOT / "docs" / "integration.md").read_text()
    assert [name for name in metrics if f"`{name}`" not in manual] == []


def test_every_setting_is_documented():
    manual = "".join((ROOT / f"docs/{n}.md").read_text() for n in ("configuration", "launcher"))
    kinds = (ext.Config, ext.PlacementConfig, TrainJob, Parallel, EngineSettings)
    keys = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    assert [key for key in keys if f"`{key}`" not in manual] == []
    assert resolve_config(ROOT / "configs" / "plugin.yaml").placement.num_ranks == 8


def public_names():
    """Each exported name, and the public members of each exported class."""
    for module in (ext, ext.cpu, launcher, layouts, swift):
        for name in module.__all__:
            yield name
            item = getattr(module, name)
            # The settings' keys are in configuration.md.
            if inspect.isclass(item) and item not in (ext.Config, ext.PlacementConfig):
                for base in item.__mro__:
                    if base.__module__.startswith(ext.__name__):
                        members = [*vars(base), *inspect.get_annotations(base)]
                        yield from (member for member in members if not member.startswith("_"))


def test_every_public_name_is_in_the_api_reference():
    page = (ROOT / "docs" / "api.md").read_text()
    # What a code span starts with: a name or a dotted one, and not a call's arguments.
    spans = [re.match(r"[\w.]*", span)[0] for span in re.findall(r"`([^`]+)`", page)]
    documented = {name for span in spans for name in span.split(".")}
    assert sorted(set(public_names()) - documented) == []


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.stem
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_has_each_trainers_line():
    rows = re.findall(r"^\| \[.*?\]\(trainers/(\w+)\.md\) \| `(.*?)`", TRAINERS.read_text(), re.M)
    assert {name for name, _ in rows} == {page.stem for page in ROOT.glob("docs/trainers/*.md")}
    for name, line in rows:
        assert re.search(rf"trainers/{name}\.md.*`{re.escape(line)}`", PAGES[0].read_text())


def test_troubleshooting_quotes_real_messages():
    source = " ".join(path.read_text() for path in ROOT.glob("megatron_moe_ext/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # a message that is split over lines
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 20
    assert [part for text in quoted for part in text.split("…") if part.strip() not in source] == []
