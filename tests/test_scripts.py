"""Benchmarks and scripts are too slow to run here, and mypy doesn't read them. A rename must not break them unseen."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(
    str(path.relative_to(ROOT)) for name in ("benchmarks", "scripts") for path in (ROOT / name).rglob("*.py")
)


@pytest.mark.parametrize("script", SCRIPTS)
def test_what_a_script_imports_from_greenroom_exists(script):
    for node in ast.walk(ast.parse((ROOT / script).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "greenroom":
            module = import_module(node.module)
            for each in node.names:
                assert hasattr(module, each.name) or import_module(f"{node.module}.{each.name}")
