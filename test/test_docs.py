import re
import runpy
from pathlib import Path

import pytest

from torch_ragged import ops

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def test_the_reference_has_every_operator():
    reference = (ROOT / "docs/operators.md").read_text()
    assert [name for name in ops.__all__ if f"`{name}(" not in reference] == []


def test_the_table_of_functions_is_current():
    assert runpy.run_path(str(ROOT / "docs/list_functions.py"))["page"]() == (ROOT / "docs/functions.md").read_text()


@pytest.mark.large
@pytest.mark.parametrize(
    "name",
    [
        "encoder",
        "recommender",
        "sentence_embeddings",
        "generation",
        "transcription",
        "image_classification",
        "hierarchical_attention",
    ],
)
def test_the_example_programs_pass_their_own_checks(name, monkeypatch):
    monkeypatch.setattr("sys.argv", [name])
    try:
        runpy.run_path(str(ROOT / f"docs/examples/{name}.py"), run_name="__main__")
    except OSError as error:
        pytest.skip(f"its model cannot be downloaded: {error}")


@pytest.mark.large
def test_the_demo_runs(capsys):
    runpy.run_path(str(ROOT / "docs/examples/demo.py"))
    assert capsys.readouterr().out.count("equal") == 6
