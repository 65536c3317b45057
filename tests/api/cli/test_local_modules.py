"""Which commands may import from the working folder."""

import sys

import pytest

import metaschedule as ms
from metaschedule.cli.app import app


@pytest.mark.parametrize("name", ["tune", "compare"])
def test_the_working_folder_is_searched_only_for_a_named_module(name, tmp_path, monkeypatch):
    (tmp_path / f"agent_for_{name}.py").write_text("def first(observation):\n    return 0\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    for agent, is_searched in [("random", False), (f"agent_for_{name}:first", True)]:
        with pytest.raises(ms.InputError, match="abacus"):  # which is checked after the agent
            app([name, "GMM:0", "--agent", agent, "--target", "abacus"], standalone_mode=False)
        assert (str(tmp_path) in sys.path) == is_searched
