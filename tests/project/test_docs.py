import re
from pathlib import Path

import pytest

import models

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    for name in set(re.findall(r'from_pretrained\(\s*"(.*?)"', code)):
        models.tokenizer(name)  # which skips the test without a network
    monkeypatch.chdir(tmp_path)
    exec(code, {})
