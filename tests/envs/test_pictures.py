"""What `render_mode="rgb_array"` draws."""

import gymnasium as gym
import pytest
from PIL import ImageColor

import metaschedule as ms
from metaschedule.envs import frame, render


def has(picture, colour):
    return (picture == ImageColor.getrgb(colour)).all(axis=2).any()


def frames(**settings):
    env = gym.make("MetaSchedule-v0", reward="model", render_mode="rgb_array", **settings)
    env.reset(seed=0)
    seen, done = [env.render()], False
    while not done:
        done = env.step(1)[2]
        seen.append(env.render())
    return seen


@pytest.fixture
def written(monkeypatch):
    """Every line that is drawn, with the pixel at which it ends."""
    lines, draw = [], frame.ImageDraw.ImageDraw.text

    def text(self, place, line, colour, font):
        lines.append((line, place[0] + font.getlength(line), place[1] + font.size))
        draw(self, place, line, colour, font)

    monkeypatch.setattr(frame.ImageDraw.ImageDraw, "text", text)
    return lines


@pytest.mark.parametrize(("target", "kind"), [("x86-avx2", "unroll"), ("cuda:sm_90", "threadIdx")])
def test_frames_have_one_size_and_colour_loops_by_kind(target, kind, written):
    first, *others = seen = frames(workload="C2D:0", target=target)
    assert {(each.shape, each.dtype.name) for each in seen} == {((720, 960, 3), "uint8")}
    assert len({each.tobytes() for each in seen}) == len(seen)
    assert has(others[-1], render.LOOP_COLOURS[kind]) and not has(first, render.LOOP_COLOURS[kind])
    assert has(first, render.WEIGHT) and not has(others[-1], render.WEIGHT)
    assert any(line.startswith("predicted, ") for line, _, _ in written)
    assert all(right <= 960 and bottom <= 720 for _, right, bottom in written)


def test_the_font_is_monospaced():
    font = frame._font(12, bold=False)
    assert font.getlength("iii") == font.getlength("WµW") == 3 * frame.Grid(12).advance


def test_a_long_nest_is_shown_from_the_stage_of_the_decision(written):
    def ask(draft):
        yield ms.Decision("wide", "tile", range(1, 100), stage="Y20")

    y = x = ms.placeholder((8, 8), name="X")
    for n in range(60):
        y = ms.compute((8, 8), (lambda t: lambda i, j: t[j, i] + 1)(y), name=f"Y{n}")
    frames(workload=ms.Workload(x, y, name="a\nlong name " * 40), rules=[ask], target="x86-avx2")
    lines = [line for line, _, _ in written]
    assert lines[2] == "# 80 more lines above" and lines[3].startswith("# Y20")
    assert "(97, 98, 99)" in map(str.strip, lines)
    assert any(line.endswith("more lines below") for line in lines)
    assert all(right <= 960 and bottom <= 720 for _, right, bottom in written)


def test_an_excerpt_counts_the_lines_that_it_leaves_out():
    lines = list("abcdefgh")
    assert frame.excerpt(lines, 8, first=5) == lines
    assert frame.excerpt(lines, 3) == ["a", "b", "# 6 more lines below"]
    assert frame.excerpt(lines, 3, first=3) == ["# 3 more lines above", "d", "# 4 more lines below"]
    assert frame.excerpt(lines, 3, first=7) == ["# 6 more lines above", "g", "h"]
