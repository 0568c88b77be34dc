import ast
import re
from pathlib import Path

import offload_disk


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def test_every_message_that_the_page_quotes_is_in_the_source(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    trees = [ast.parse(path.read_bytes()) for path in Path(offload_disk.__file__).parent.rglob("*.py")]
    messages = "\n".join(text_of(node) for tree in trees for node in ast.walk(tree))
    assert len(quotes) > 30
    assert not [quote for quote in quotes if quote not in messages]
