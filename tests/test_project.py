"""The layout of the source."""

import ast
import subprocess
import sys

import pytest

from support import ROOT

LAYERS = ["codegen", "cost_model", "envs", "agents", "api"]


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_folder_imports_only_from_those_below_it(layer):
    used = set()
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"a relative import in {path}"
                used.add(node.module)
            elif isinstance(node, ast.Import):
                used.update(alias.name for alias in node.names)
    ours = {[*name.split("."), "api"][1] for name in used if name.split(".")[0] == "metaschedule"}
    assert ours and ours <= set(LAYERS[: LAYERS.index(layer) + 1])


def python(*args, cwd):
    result = subprocess.run([sys.executable, *args], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_environment_needs_no_import_and_no_torch(tmp_path):
    script = (
        "import sys, gymnasium; gymnasium.make('metaschedule:MetaSchedule-v0').reset();"
        "print(sorted({'torch', 'xgboost', 'stable_baselines3'} & set(sys.modules)))"
    )
    assert python("-c", script, cwd=tmp_path).strip() == "[]"
