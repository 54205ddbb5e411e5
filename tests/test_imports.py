import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def find_modules():
    modules = {}
    for directory in ("fastda", "kernels", "pipelines", "bench"):
        for path in (ROOT / directory).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            modules[name if directory in ("fastda", "bench") else f"fastda.{name}"] = path
    return modules


def find_imports(source, modules):
    """Return the `modules` that `source` imports anywhere, including in functions and under TYPE_CHECKING."""
    imports = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports are not resolved"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            imports |= {name if name in modules else node.module for name in names}
    return imports & set(modules)


def test_find_imports_includes_function_level_and_type_checking_imports():
    source = "import os\nif TYPE_CHECKING:\n    from a import b\ndef f():\n    import c\n    from d import name"
    assert find_imports(source, {"a", "a.b", "c", "d"}) == {"a.b", "c", "d"}


@pytest.mark.slow
def test_source_has_no_import_cycle():
    modules = find_modules()
    graph = {name: find_imports(path.read_bytes(), modules) for name, path in modules.items()}
    assert "fastda.errors" in graph["fastda.config.fields"] and "fastda.kernels.backend" in graph
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
