"""The manual's code, links and figure, and the examples."""

import re
import subprocess
import sys

import pytest

import metaschedule as ms
from metaschedule import agents
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Each example's arguments for a short run, and a pattern of what it then prints.
EXAMPLES = {
    "01_first_episode.py": ("", r"reward [01]\.\d+, \d+ GFLOP/s"),
    "02_train_and_evaluate.py": ("--steps 256 --workloads 1", r"\d  times the speed of random"),
    "03_single_file_ppo.py": ("--steps 1", r"mean test reward 0\.\d+ before"),
    "04_write_an_agent.py": ("--trials 3", r"trials +3,"),
    "05_compare_agents.py": ("--workloads 1 --trials 2 --seeds 1", r"random search's: \d"),
    "06_write_a_rule.py": ("", "GFLOP/s"),
    "07_schedule_by_hand.py": ("", "GFLOP/s"),
    "10_black_box_optimiser.py": ("--generations 1", r"predicted \S+ µs, measured \d"),
    "11_compare_a_trained_model.py": ("--steps 0 --workloads 1", r"\| my model \| [01]\.\d+ "),
    "12_tune_with_a_function.py": ("--trials 2", r"trials +2,(?s:.*)queries +[1-9]"),
    "13_torchrl.py": ("--updates 1", r"mean reward 0\.\d+, 0 of 1536 actions masked"),
    "14_rllib.py": ("--updates 1 --steps 256", r"mean reward 0\.\d+, 0 actions masked"),
    "15_minari.py": ("--episodes 2", r"reward (\S+), replayed \1, .*\nreward (\S+), replayed \2,"),
    "17_language_model.py": ("--scripted", r"(?s)Refused.*Predicted time.*\nreward 0\.[5-9]"),
    "18_table_benchmark.py": ("--seeds 2 --task conv2d-legacy", r"climber scores -?[01]\.\d+ \("),
    "16_graph_network.py": ("--workloads 1 --epochs 1 --reward model", r"expert earns [01]\.\d"),
}


def python(*args, cwd):
    result = subprocess.run([sys.executable, *args], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, tmp_path):
    arguments, expected = EXAMPLES[path.name]
    assert re.search(expected, python(path, *arguments.split(), cwd=tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    script = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))
    assert python("-c", f"{script}\nprint('done')", cwd=tmp_path).endswith("done\n")


def test_the_api_reference_lists_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    listed = set(re.findall(r"^::: (\S+)", text, re.M))
    public = {f"{module.__name__}.{name}" for module in (ms, agents) for name in module.__all__}
    assert public - listed == {"metaschedule.Decision"}  # it is shown with the rules


def test_the_headline_figure_can_be_drawn_from_the_manuals_tables(tmp_path):
    python(ROOT / "benchmarks/headline.py", "--output", "figure.png", cwd=tmp_path)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_ci_runs_the_readmes_commands_as_they_are_typed():
    commands = re.findall(r"^    (python3 .*)", (ROOT / "README.md").read_text(), re.M)
    assert len(commands) == 2 and set(commands) <= set((ROOT / ".ci/run").read_text().splitlines())
