"""No module imports itself through others, in any crate or in the package."""

import ast
import graphlib
import re

import pytest
from jobs import ROOT

CRATES = sorted(path.parent.name for path in ROOT.glob("crates/*/src"))


def modules_in(root, suffix, folder_names):
    """Each file by its module's path. A folder's own file stands for the folder."""
    paths = {it.relative_to(root).with_suffix("").parts: it for it in root.rglob(f"*{suffix}")}
    return {path[:-1] if path[-1] in folder_names else path: it for path, it in paths.items()}


def check_order(modules, imports_of):
    """`imports_of` gives paths, each of which starts with that of a module."""

    def module_of(path):
        return next(path[:end] for end in range(len(path), -1, -1) if path[:end] in modules)

    graph = {it: set(map(module_of, imports_of(it))) - {it} for it in modules}
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


def rust_paths(text):
    """Every path with `::` in the code, with the braces of `use` multiplied out."""
    text = re.sub(r"//.*", "", text)
    while group := re.search(r"((?:\w+::)+)\{([^{}]*)\}", text):
        paths = ", ".join(group[1] + it.strip() for it in group[2].split(",") if it.strip())
        text = text[: group.start()] + paths + text[group.end() :]
    return [tuple(it.split("::")) for it in re.findall(r"(?<![\w:])\w+(?:::\w+)+", text)]


@pytest.mark.parametrize("crate", CRATES)
def test_no_rust_modules_import_each_other(crate):
    modules = modules_in(ROOT / "crates" / crate / "src", ".rs", ("lib", "mod"))

    def imports_of(module):
        for path in rust_paths(modules[module].read_text()):
            ups = path.count("super")
            if path[0] == "crate":
                yield path[1:]
            elif ups or path[0] == "self":
                yield module[: len(module) - ups] + path[ups or 1 :]
            elif (*module, path[0]) in modules:
                yield module + path

    check_order(modules, imports_of)


def test_no_python_modules_import_each_other():
    modules = modules_in(ROOT / "crates/python/package/shardkeep", ".py", ("__init__",))
    modules[("_native",)] = ROOT / "crates/python/package/shardkeep/_native.pyi"

    def imports_of(module):
        folder = module if modules[module].stem == "__init__" else module[:-1]
        for node in ast.walk(ast.parse(modules[module].read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                start = folder[: len(folder) - node.level + 1]
                start += tuple(node.module.split(".")) if node.module else ()
                yield from ((*start, alias.name) for alias in node.names)

    check_order(modules, imports_of)
