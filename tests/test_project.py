"""What importing the package costs."""

import subprocess
import sys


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
