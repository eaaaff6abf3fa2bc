"""The manual's examples, as they stand."""

import re
from pathlib import Path

import pytest

TOP = Path(__file__).parents[3]
PAGES = (TOP / "README.md").read_text() + (TOP / "docs/python.md").read_text()
# Each is a whole program. A text block that follows at once is what it prints.
EXAMPLES = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGES, re.DOTALL)


def test_there_are_examples():
    assert len(EXAMPLES) >= 6


@pytest.mark.parametrize(("program", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_what_its_page_shows(node, vendor, program, output):
    node.set("fraud-vendor --max-concurrent 5")
    node.set("reports --max-concurrent 5")
    node.set("llm-tokens --max-rate 90000/1m --counts cost")
    node.set("llm --max-concurrent 8 --also llm-tokens")
    vendor.open.set()
    node.environment.update(OPENAI_BASE_URL=f"{vendor.url}/v1", OPENAI_API_KEY="none")
    program = program.replace("127.0.0.1:7400", node.address).replace("https://api.example.com", vendor.url)
    assert output in node.run("-c", program)
