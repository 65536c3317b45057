"""The layout of the source: what may import what."""

import ast
import graphlib
from collections import defaultdict

import pytest

import metaschedule as ms
from support import ROOT

LAYERS = ["common", "codegen", "workloads", "cost_model", "envs", "agents", "api"]


def file_of(module, root):
    """The file of one of our modules, from `root`, as a tuple of names. None if there is none."""
    top, *names = module.split(".")
    path = root.joinpath(*(names if names and names[0] in LAYERS else ["api", *names]))
    files = [each for each in (path / "__init__.py", path.with_suffix(".py")) if each.is_file()]
    return files[0].relative_to(root).parts if top == "metaschedule" and files else None


def imports(root):
    """Pairs of a file and one that it imports, for types alone and inside functions too."""
    for path in sorted(path for layer in LAYERS for path in (root / layer).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"a relative import in {path}"
                used = [
                    file_of(f"{node.module}.{each.name}", root) or file_of(node.module, root)
                    for each in node.names
                ]
            elif isinstance(node, ast.Import):
                used = [file_of(each.name, root) for each in node.names]
            else:
                continue
            yield from ((path.relative_to(root).parts, each) for each in used if each)


def upward_imports(root):
    return [
        f"{'/'.join(user)} imports {'/'.join(used)}"
        for user, used in imports(root)
        if LAYERS.index(used[0]) > LAYERS.index(user[0])
    ]


def cycles(root):
    """By folder, a cycle among its files and subfolders."""
    graphs = defaultdict(lambda: defaultdict(set))
    for user, used in imports(root):
        if user != used:
            depth = next(n for n in range(len(user)) if user[n] != used[n])
            graphs["/".join(user[:depth])][user[depth]].add(used[depth])
    found = {}
    for folder, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            found[folder] = set(error.args[1])
    return found


def test_a_layer_imports_only_from_those_below_it():
    assert {user[0] for user, _ in imports(ROOT)} == set(LAYERS)
    assert upward_imports(ROOT) == []


def test_no_folder_has_a_cycle_among_its_files_and_subfolders():
    assert cycles(ROOT) == {}


def test_what_both_targets_rules_use_imports_from_neither_and_nor_do_they_from_each_other():
    pairs = {(a[2], b[2]) for a, b in imports(ROOT) if a[:2] == b[:2] == ("envs", "space")}
    users = {user for user, used in pairs if used in ("cpu", "cuda") and user != used}
    assert users == {"presets.py", "space.py"}  # which runs the compiled space that presets picks


def test_no_module_at_the_top_hides_a_public_name():
    modules = {path.stem for path in (ROOT / "api").iterdir()} | set(LAYERS)
    assert modules & set(ms.__all__) == {"rules"}  # which is that module


def planted(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    "line",
    [
        "from metaschedule.envs.sub.b import name",
        "from metaschedule.envs.sub import b",
        "import metaschedule.envs.sub.b",
        "if TYPE_CHECKING:\n    from metaschedule.envs.sub.b import Name",
        "def function():\n    from metaschedule.envs.sub import b",
    ],
)
def test_a_planted_cycle_and_a_planted_upward_import_are_found(line, tmp_path):
    """No two of these files import each other: the cycle is between a file and a folder."""
    files = {"envs/sub/b.py": "", "envs/sub/c.py": "from metaschedule.envs import a"}
    root = planted(tmp_path, files | {"envs/a.py": ""})
    assert not cycles(root) and not upward_imports(root)
    planted(root, {"envs/a.py": line, "codegen/d.py": line})
    assert cycles(root) == {"envs": {"a.py", "sub"}}
    assert upward_imports(root) == ["codegen/d.py imports envs/sub/b.py"]
