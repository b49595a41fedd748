"""What the import check cannot say about the source."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter

from tests.support.programs import ROOT

SOURCE = ROOT / "proxy"
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}


def test_no_files_import_each_other_however_indirectly():
    """Imports inside functions, and those for type checking, count too."""
    graph = {module: set() for module in TREES}
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in TREES else node.module for name in names}
    assert len(list(TopologicalSorter(graph).static_order())) >= len(TREES) > 200


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
