"""Imports follow the layer order, form no cycle, and keep kernels and `--help` lightweight."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import popstrat_dask

PACKAGE = "popstrat_dask"
ROOT = Path(popstrat_dask.__file__).parent
# A module may import from its own layer and from those that follow it.
LAYERS = [
    {"__main__"},
    {"cli"},
    # The package itself offers every public name, so `import popstrat_dask` counts as this layer.
    {"__init__", "study", "demonstration", "advice"},
    {"report"},
    {"calibration"},
    {"simulation"},
    {"association"},
    {"models"},
    {"structure"},
    {"genotypes"},
    {"io"},
    {"cluster"},
    {"execution"},
    {"storage"},
    {"results"},
    {"kernels"},
    {"exceptions", "typing"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted(ROOT.rglob("*.py"))
}


def iter_imports(module, source):
    """Yield each name that `source` imports, including in functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = module.split(".")[: -node.level]
            origin = ".".join(filter(None, [*parent, node.module]))
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def list_package_imports(module, source):
    return [name for name in iter_imports(module, source) if name.partition(".")[0] == PACKAGE]


def list_upward_imports(module, source):
    def get_depth(name):
        return DEPTH.get([*name.split("."), ""][1], DEPTH["__init__"])

    return [
        name for name in list_package_imports(module, source) if get_depth(name) < get_depth(module)
    ]


def find_import_cycle(sources):
    """Return the modules of one import cycle in `sources`, or an empty list."""

    def resolve_module(name):
        while name and name not in sources:
            if f"{name}.__init__" in sources:
                return f"{name}.__init__"
            name = name.rpartition(".")[0]
        return name

    graph = {
        module: {resolve_module(name) for name in list_package_imports(module, source)}
        for module, source in sources.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def list_loaded_libraries(code):
    """Run `code` in a new interpreter, and return the third-party libraries that it imported."""
    script = f"import sys\nbefore = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    names = {name.partition(".")[0] for name in process.stdout.splitlines()[-1].split()}
    return names - sys.stdlib_module_names


def test_every_module_has_a_layer():
    assert {module.split(".")[1] for module in SOURCES} == set(DEPTH)


def test_imports_point_down():
    upward = {module: list_upward_imports(module, source) for module, source in SOURCES.items()}
    assert {module: names for module, names in upward.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from popstrat_dask.report.text import format_cells",
        "from popstrat_dask import pca",
        "import popstrat_dask as ps",
        "from ..structure import pca",
        "def late():\n    import popstrat_dask.cli",
        "if TYPE_CHECKING:\n    from popstrat_dask import advice",
    ],
)
def test_upward_import_is_detected_in_any_form(source):
    assert list_upward_imports("popstrat_dask.genotypes.cohort", source)
    assert not list_upward_imports("popstrat_dask.cli.pca", source)


def test_no_import_cycle_exists():
    assert find_import_cycle(SOURCES) == []


@pytest.mark.parametrize(
    "source",
    [
        "import popstrat_dask.io.first",
        "from . import first",
        "def load():\n    from popstrat_dask.io.first import read",
        "if TYPE_CHECKING:\n    from .first import Reader",
        "from popstrat_dask.io import read",
    ],
)
def test_import_cycle_is_detected_in_any_form(source):
    sources = {
        "popstrat_dask.io.__init__": "from .first import read",
        "popstrat_dask.io.first": "from popstrat_dask.io import second",
        "popstrat_dask.io.second": "import numpy",
    }
    assert find_import_cycle(sources) == []
    cycle = find_import_cycle(sources | {"popstrat_dask.io.second": source})
    assert {"popstrat_dask.io.first", "popstrat_dask.io.second"} <= set(cycle)


def test_no_private_name_is_imported():
    names = [
        name for module, source in SOURCES.items() for name in list_package_imports(module, source)
    ]
    assert [name for name in names if "._" in name] == []


def test_kernels_import_no_dask():
    kernels = [module for module in SOURCES if module.startswith(f"{PACKAGE}.kernels.")]
    imported = {
        name.partition(".")[0]
        for kernel in kernels
        for name in iter_imports(kernel, SOURCES[kernel])
    }
    loaded = list_loaded_libraries(f"import {', '.join(kernels)}")
    assert "numba" in imported & loaded
    assert not {"dask", "distributed"} & (imported | loaded)


@pytest.mark.parametrize("arguments", [["--help"], ["regions", "--help"]])
def test_help_imports_no_library_but_click(arguments):
    statement = f"load_commands()({arguments}, standalone_mode=False)"
    loaded = list_loaded_libraries(f"from popstrat_dask.cli import load_commands\n{statement}")
    assert loaded == {PACKAGE, "click", "lazy_loader"}
