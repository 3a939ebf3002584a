"""Holds the package to the rules in docs/architecture.md."""

import ast
import collections
import graphlib
import sys

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "cudatriage"
BASICS = ("errors", "files", "migrations", "shell", "version", "wording")
PROTOCOL = "probe.protocol"
STAGES = ("report", "facts", "logs", "runner", "diagnosis", "views", "patches", "probe")
MAY_IMPORT = {
    "report": (PROTOCOL,),
    "facts": (PROTOCOL,),
    "logs": ("facts", PROTOCOL),
    "runner": ("facts", PROTOCOL, "probe.files"),
    "diagnosis": ("facts", "report", PROTOCOL),
    "views": ("report", PROTOCOL),
    "patches": ("report", PROTOCOL),
    "api": STAGES,
    "cli": (*STAGES, "api"),
    "integrations": (*STAGES, "api"),
}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(file): file for file in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(file.read_text(encoding="utf-8")) for name, file in FILES.items()}


def imports(module):
    """Every dotted name that it imports: late, for types only, or in the usual way."""
    package = FILES[module].relative_to(ROOT).parts[:-1]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            home = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{home}.{alias.name}" for alias in node.names)


def within(name, *parts):
    return f"{name}.".startswith(tuple(f"cudatriage.{part}." for part in parts))


def imports_of(part):
    modules = [module for module in FILES if within(module, part)]
    assert modules
    return [(module, name) for module in modules for name in imports(module)]


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_data_flows_one_way(part):
    ours = [(module, name) for module, name in imports_of(part) if name.startswith("cudatriage.")]
    assert [found for found in ours if not within(found[1], part, *BASICS, *MAY_IMPORT[part])] == []


def test_no_modules_import_each_other_in_a_circle():
    def home(name):
        return name if name in FILES else name.rpartition(".")[0]

    # The package's __init__ only names the public API, and imports it on first use.
    graph = {
        module: {home(name) for name in imports(module)} & FILES.keys() - {module, "cudatriage"}
        for module in FILES
    }
    assert "cudatriage.probe.installation" in graph["cudatriage.probe.sessions.run_session"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle


@pytest.mark.parametrize("part", [*MAY_IMPORT, PROTOCOL, "probe.files"])
def test_torch_is_left_to_the_rest_of_the_probe(part):
    assert [found for found in imports_of(part) if found[1].partition(".")[0] == "torch"] == []


@pytest.mark.parametrize("part", ["probe", PROTOCOL])
def test_the_probe_and_its_protocol_can_be_copied_out_alone(part):
    allowed = {*sys.stdlib_module_names, "torch"}
    foreign = [found for found in imports_of(part) if found[1].partition(".")[0] not in allowed]
    assert [found for found in foreign if not within(found[1], part)] == []
    for module in (module for module in FILES if within(module, part)):
        assert "from cudatriage" not in FILES[module].read_text(encoding="utf-8")


@pytest.mark.parametrize("part", ["hooks", "checks"])
def test_hooks_and_checks_know_no_policy_and_no_investigation(part):
    later = ("probe.sessions", "probe.explain", "probe.history", "probe.installation")
    assert [found for found in imports_of(f"probe.{part}") if within(found[1], *later)] == []


def test_private_names_of_torch_stand_in_one_module():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    not_torchs = {"_replace", "_getframe", "_current_frames", "_identity", "_repr_html_", "_exit"}
    found = []
    for module in FILES.keys() - {"cudatriage.probe.torch_compat"}:
        from_torch = [name for name in imports(module) if name.startswith("torch.")]
        found += [(module, name) for name in from_torch if any(map(is_private, name.split(".")))]
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                is_own = ast.unparse(node.value) in ("self", "folder", "end_event")
                found += [] if is_own or node.attr in not_torchs else [(module, ast.unparse(node))]
    assert found == []


def test_a_name_means_one_thing():
    files = collections.Counter(file.name for file in FILES.values())
    assert {name for name, count in files.items() if count > 1} == {"__init__.py"}
    classes = collections.Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in classes.items() if count > 1] == []


def test_every_part_has_a_rule():
    parts = {name.split(".")[1] for name in FILES if "." in name} - {"__main__"}
    assert parts == {*MAY_IMPORT, *BASICS, "probe"}


def test_nothing_needs_a_name_that_condas_pythons_lack():
    used = {
        ast.unparse(node)
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
    }
    assert used & {"os.O_PATH", "os.memfd_create"} == set()
