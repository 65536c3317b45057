"""While a batch's threads run compiled code, nothing else may touch its episodes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.envs import stepping
from metaschedule.envs.episode import Batch, Episode


def batch():
    return Batch([Episode(ms.Space("GMM:0")) for _ in range(4)], threads=2)


def part_of(arguments):
    return arguments[-2]


def test_ctrl_c_waits_for_the_other_threads(monkeypatch):
    has_begun, has_ended = threading.Event(), threading.Event()

    def visit(*arguments):
        if part_of(arguments):
            has_begun.set()
            time.sleep(0.05)
            has_ended.set()
        else:
            has_begun.wait()
            raise KeyboardInterrupt
        return 0

    monkeypatch.setattr(stepping, "visit_beside_others", visit)
    with pytest.raises(KeyboardInterrupt):
        batch().advance(np.zeros(4, int))
    assert has_ended.is_set()


def test_an_error_in_another_thread_reaches_the_caller(monkeypatch):
    has_begun = threading.Event()

    def visit(*arguments):
        (has_begun.set if part_of(arguments) else has_begun.wait)()
        return 0 // (part_of(arguments) - 1)

    monkeypatch.setattr(stepping, "visit_beside_others", visit)
    with pytest.raises(ZeroDivisionError):
        batch().advance()


def test_two_callers_take_turns(monkeypatch):
    shared, inside, most = batch(), [], []

    def visit(*arguments):
        if not part_of(arguments):
            inside.append(0)
            time.sleep(0.05)
            most.append(len(inside))
            inside.pop()
        return 0

    monkeypatch.setattr(stepping, "visit_beside_others", visit)
    list(ThreadPoolExecutor(2).map(shared.advance, [None, None]))
    assert most == [1, 1]


@pytest.mark.parametrize("working", [0, 1, 2])
def test_one_thread_takes_over_the_slots_of_idle_ones(monkeypatch, working):
    real, has_ended = stepping.visit_beside_others, threading.Event()

    def visit(*arguments):
        if part_of(arguments) != working:
            return int(not has_ended.wait())
        real(*arguments)
        has_ended.set()
        return real(*arguments)

    monkeypatch.setattr(stepping, "visit_beside_others", visit)
    episodes = [Episode(ms.Space("GMM:0")) for _ in range(7)]
    Batch(episodes, threads=3).advance(np.ones(7, int))
    assert [each.actions for each in episodes] == [(1,)] * 7
