"""The observation "graph": its tables, its pointers, its sizes, and that it is Markov."""

import copy
import hashlib
import pickle
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import metaschedule as ms
from metaschedule.envs.graph.sizes import FOR_DATASETS, FOR_FUNCTIONS, needed
from support import programs

ID, COLUMNS = "MetaSchedule-v0", ms.GraphObservation.COLUMNS
FROZEN = {"target": "x86-avx2", "reward": "model", "observation": "graph"}
SMALL = "matmul(m=24, n=40, k=36)"
SPACES = [(t, r) for t in ("x86-avx2", "cuda:sm_90") for r in ("default", "legacy", "open")]


def make(**settings):
    return gym.make(ID, **FROZEN | settings).unwrapped


def column(observation, key, name):
    values = observation[key][..., COLUMNS[key].index(name)]
    mask = observation.get(f"{key.removesuffix('_links')}_mask")
    return values if mask is None else values[mask]


def unscaled(values, bits=32):
    return np.rint(2 ** (bits * np.float64(values)) - 1).astype(int).tolist()


def first_loop(observation):
    return 1 + len(observation["stages"])


def first_access(observation):
    return first_loop(observation) + len(observation["loops"])


def answer(env, *choices):
    for each in choices:
        observation, *_ = env.step(list(env.decision.choices).index(each))
    return observation


def until(env, name):
    while env.decision.name != name:
        env.step(0)
    return env.observe()


def digest(observation):
    found = hashlib.sha1()
    for key, each in sorted(observation.items()):
        mask = observation.get(f"{key.removesuffix('_links')}_mask")
        found.update(key.encode() + (each if mask is None else each[mask]).tobytes())
    return found.digest()


def random_action(env, rng, stops):
    """`stops` is the probability of stopping before each move of the open rules."""
    count, may_stop = len(env.decision.choices), env.decision.choices[0] == "stop"
    return 0 if may_stop and rng.random() < stops else int(rng.integers(int(may_stop), count))


def chained_products(count=3):
    inputs = [x := ms.placeholder((64, 64), name="X")]
    for n in range(count):
        inputs.append(w := ms.placeholder((64, 64), name=f"W{n}"))
        body = partial(lambda x, w, k, i, j: ms.sum(x[i, k] * w[k, j], k), x, w, ms.reduce_axis(64))
        x = ms.compute((64, 64), body, f"P{n}")
    return ms.Workload(inputs, [x])


@pytest.mark.parametrize(("target", "rules"), SPACES)
def test_every_link_leads_to_a_node_and_padding_is_zero(target, rules):
    rng = np.random.default_rng(0)
    workloads = ["C2D:0", "SFM:0", ms.generate(rng, 5), programs.argmax(), programs.recurrent()]
    env = make(workload=[*workloads, programs.blurs()], target=target, rules=rules, order="cycle")
    check_env(env, skip_render_check=True)
    for _ in env.workloads:
        seen, _ = env.reset()
        while True:
            assert seen in env.observation_space
            masks = [seen[f"{name}_mask"] for name in ("stages", "loops", "accesses")]
            is_node = np.concatenate([[True], *masks])
            assert all(is_node[seen[key]].all() for key in COLUMNS if key.endswith("_links"))
            for key in COLUMNS:
                if (mask := seen.get(f"{key.removesuffix('_links')}_mask")) is not None:
                    assert not seen[key][mask.sum() :].any()
            stages = env.partial.graph.stages.values()
            assert column(seen, "loops", "is_present").sum() == sum(len(e.loops) for e in stages)
            if not env.decision:
                break
            np.testing.assert_equal(seen["choices_mask"], env.action_masks())
            seen, *_ = env.step(random_action(env, rng, 0.1))
        assert not seen["choices_mask"].any() and not seen["decision"].any()


def test_the_tables_of_a_tiled_and_packed_product():
    env = make(workload=SMALL, rules="open")
    env.reset(seed=0)
    answer(env, "split", "j", 8, "vectorize", "j_1", "cache", "B")
    seen = answer(env, "compute_at", "j_0")
    loops = ["ax0", "ax1", "i", "j_0", "j_1", "k", "j"]  # B.global's, and then C's
    node = {name: first_loop(seen) + n for n, name in enumerate(loops)} | {None: 0}
    assert unscaled(column(seen, "loops", "extent")) == [36, 8, 24, 5, 8, 36, 40]
    assert unscaled(column(seen, "loops", "full_extent"))[:2] == [36, 40]
    assert column(seen, "loops", "is_vectorized").tolist() == [0, 0, 0, 0, 1, 0, 0]
    assert column(seen, "loops", "is_reduction").tolist() == [0, 0, 0, 0, 0, 1, 0]
    assert column(seen, "loops_links", "stage").tolist() == [3, 3, 4, 4, 4, 4, 4]
    for name, expected in {
        "outer_loop": ["j_0", "ax0", None, "i", "j_0", "j_1", None],
        "split_from": [None, None, None, "j", "j", None, None],
    }.items():
        assert column(seen, "loops_links", name).tolist() == [node[each] for each in expected]
    assert column(seen, "stages_links", "attached_to").tolist() == [0, 0, node["j_0"], 0]
    assert unscaled(column(seen, "stages", "buffer_bytes"), 40)[2] == 36 * 8 * 4
    assert column(seen, "accesses_links", "tensor").tolist() == [3, 2, 4, 1, 3]
    assert column(seen, "accesses", "is_write").tolist() == [1, 0, 1, 0, 0]
    strides, by_axis = defaultdict(dict), defaultdict(dict)
    edges = seen["strides_links"][seen["strides_mask"]] - [first_access(seen), first_loop(seen)]
    steps, sorts = (
        unscaled(column(seen, "strides", "stride")),
        column(seen, "strides", "is_of_axis"),
    )
    for (access, loop), step, is_of_axis in zip(edges, steps, sorts, strict=True):
        (by_axis if is_of_axis else strides)[access][loops[loop]] = step
    assert by_axis[0] == {"ax0": 40, "ax1": 1} and by_axis[4] == {"j": 1, "k": 40}
    assert list(strides.values()) == [
        {"ax0": 8, "ax1": 1},
        {"j_0": 8, "ax0": 40, "ax1": 1},
        {"i": 40, "j_0": 8, "j_1": 1},
        {"i": 36, "k": 1},
        {"j_1": 1, "k": 8},
    ]


def test_a_fused_loop_has_an_irregular_stride_only_where_the_rows_do_not_join():
    env = make(workload=SMALL, rules="open")
    env.reset(seed=0)
    seen = answer(env, "fuse", "i")
    fused = column(seen, "strides_links", "loop") == first_loop(seen)
    assert column(seen, "strides", "is_irregular")[fused].tolist() == [0, 1, 1]  # C, A, B
    assert unscaled(column(seen, "strides", "stride")[fused]) == [1, 0, 1]
    assert unscaled(column(seen, "strides", "reach")[fused]) == [24 * 40 - 1, 23 * 36, 39]


def test_an_open_action_points_to_what_it_names():
    env = make(workload=SMALL, rules="open")
    seen, _ = env.reset(seed=0)
    i, write, pointed = first_loop(seen), first_access(seen), partial(column, name="node")
    assert not pointed(seen, "choices_links").any()
    assert column(seen, "choices", "word=split")[env.decision.choices.index("split")] == 1
    assert pointed(answer(env, "split"), "choices_links").tolist() == [i, i + 1, i + 2]
    seen = answer(env, "k")
    assert (
        set(pointed(seen, "choices_links")) == {i + 2} == {pointed(seen, "decision_links").item()}
    )
    assert column(seen, "decision", "argument=factor") == 1
    assert column(seen, "decision", "primitive=split") == 1
    seen = answer(env, 4, "cache")
    assert env.decision.choices == ("A", "B", "C")
    assert pointed(seen, "choices_links").tolist() == [write + 1, write + 2, write]
    seen = answer(env, "A", "compute_at")
    assert pointed(seen, "choices_links").tolist() == [i + 2, i + 3, i + 4, i + 5]  # the host's
    assert unscaled(column(seen, "decision", "moves_left"), 12) == 80 - 2


def test_a_templates_action_points_to_its_axis_its_access_or_its_place():
    env = make(workload="matmul(m=200, n=320, k=256)")
    seen, _ = env.reset(seed=0)

    def extents(seen):
        nodes = column(seen, "choices_links", "node") - first_loop(seen)
        return unscaled(column(seen, "loops", "extent")[nodes[nodes >= 0]])

    answer(env, "j") if env.decision.kind == "axis" else None
    assert set(extents(until(env, "C.registers.j"))) == {320}
    assert set(extents(until(env, "C.registers.i"))) == {200}
    assert set(extents(until(env, "C.depth"))) == {256}
    seen = until(env, "C.pack.B")
    none, root, *places = column(seen, "choices_links", "node")
    assert env.decision.choices[:2] == ["none", "root"] and root == 0
    assert column(seen, "accesses_links", "tensor")[none - first_access(seen)] == 2
    loops = env.partial["C"].loops
    labels = [each.removeprefix("C/") for each in env.decision.choices[2:]]
    parallel = next(e.name for e in env.partial.graph.stages["C"].loops if e.kind == "parallel")
    assert places and [loops[each - first_loop(seen)] for each in places] == [
        parallel if each == "parallel" else each for each in labels
    ]


def test_a_gpu_tiles_size_points_to_the_axis_of_the_product():
    env = make(workload="matmul(m=256, n=384, k=512)", target="cuda:sm_90")
    env.reset(seed=0)
    answer(env, 1) if env.decision.name == "C.shared_tiles" else None
    seen = until(env, "C.k.tile")
    about = column(seen, "decision_links", "node") - first_loop(seen)
    assert column(seen, "loops", "is_reduction")[about] == column(seen, "loops", "is_axis")[about]
    assert unscaled(column(seen, "loops", "extent")[about]) == 512


def ambiguities(rules, observation):
    """Episodes differ in their first steps, and then act alike. Returns how many states were
    reached in several ways, and how many of those led to several rewards."""
    env = make(workload=chained_products(), rules=rules, observation=observation)
    rng, pasts, rewards = np.random.default_rng(0), defaultdict(set), defaultdict(set)
    moves = [("split", f"P{n}", "j", size) for n in range(3) for size in (8, 16)]
    moves += [("cache", "P1", "P0"), ("parallel", "P2", "i"), ("reorder", "P0", "k", "i")]
    for _ in range(40):
        seen, _ = env.reset()
        if rules == "open":
            chosen = {moves[n][:2]: moves[n] for n in rng.choice(len(moves), 2)}
            for move in [*chosen.values(), *[("reorder", "P1", "i", "k")] * 8]:
                seen = answer(env, *move)
        else:
            for _ in range(3):
                seen, *_ = env.step(int(rng.integers(min(3, len(env.decision.choices)))))
        states = []
        while env.decision:
            states.append((digest(seen), env.episode.actions))
            seen, reward, *_ = env.step(0)
        for state, past in states:
            pasts[state].add(past)
            rewards[state].add(reward)
    return [sum(len(each) > 1 for each in found.values()) for found in (pasts, rewards)]


@pytest.mark.parametrize("rules", ["default", "open"])
def test_it_is_markov_where_the_flat_observation_is_not(rules):
    assert ambiguities(rules, "flat")[1] > 0
    merged, ambiguous = ambiguities(rules, "graph")
    assert not ambiguous and (merged > 0) == (rules == "open")  # there, moves may commute


@pytest.mark.parametrize(("target", "rules"), SPACES)
def test_distinct_states_get_distinct_observations(target, rules):
    """The names of stages and loops are no part of a state."""
    env = make(workload="matmul(m=8, n=8, k=8)", target=target, rules=rules)
    rng, states = np.random.default_rng(0), defaultdict(set)
    for _ in range(60 if rules == "open" else 15):
        seen, _ = env.reset()
        while asked := env.decision:
            nest = re.sub(r"\b[ABC]\.[\w.]+", "copy", str(env.partial))
            states[digest(seen)].add((nest, asked.name, asked.move[:1], len(asked.choices)))
            seen, *_ = env.step(random_action(env, rng, 0.4))
    assert len(states) > 20 and {len(each) for each in states.values()} == {1}


def test_the_order_of_moves_that_commute_does_not_show():
    env, seen = make(workload=SMALL, rules="open"), set()
    moves = [("fuse", "i"), ("split", "k", 3)]
    for first, second in (moves, moves[::-1]):
        env.reset()
        seen.add(digest(answer(env, *first, *second, "fuse", "i.j")))
    assert len(seen) == 1


def test_a_layout_shows_though_its_stage_computes_one_element_at_a_time():
    env, seen = make(workload="matmul(m=8, n=8, k=8)", rules="open"), set()
    for axis in range(3):
        env.reset()
        seen.add(digest(answer(env, "rfactor", axis, "compute_at", "k")))
    assert len(seen) == 3


def test_the_workloads_and_the_targets_are_told_apart():
    workloads = {*ms.dataset("test"), *ms.dataset("suite")}
    envs = [make(target=each, rules="open") for each in ("x86-avx2", "x86-avx512", "arm-neon")]
    seen = {digest(env.reset(options={"workload": w})[0]) for env in envs for w in workloads}
    assert len(seen) == len(envs) * len(workloads)


def remembers(draft):
    """Its first answer leaves no mark until the second is given."""
    size = yield ms.Decision("size", "tile", range(1, 2000), stage="C")
    if (yield ms.Decision("is_split", "own", (0, 1))):
        draft.schedule["C"].split("i", size)


@pytest.mark.parametrize("incremental", [False, True])
def test_it_shows_a_narrowed_run_and_an_answer_without_a_mark(incremental):
    env = make(workload=SMALL, rules=ms.rules.RuleSet([remembers], incremental=incremental))
    by_step = defaultdict(list)
    for actions in [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0)]:
        env.reset()
        for n, action in enumerate(actions):
            by_step[n].append(digest(seen := env.step(action)[0]))
        assert unscaled(column(seen, "answers", "size")) == [env.episode.answers["size"]]
    assert [len(set(each)) for each in by_step.values()] == [2, 3, 4]


def test_a_rule_that_is_altered_between_episodes_is_observed_afresh():
    sizes = [2, 4]

    def rule(draft):
        yield ms.Decision("size", "tile", [*sizes])

    env = make(workload=SMALL, rules=[rule])
    env.reset()
    sizes.append(8)
    assert unscaled(column(env.reset()[0], "choices", "size")) == [2, 4, 8]


def test_without_hints_no_prior_shows():
    for hints in (True, False):
        seen, _ = make(workload="C2D:0", hints=hints).reset(seed=0)
        assert (len(set(column(seen, "choices", "prior"))) > 1) == hints


def test_the_default_sizes_serve_every_dataset_and_generated_workloads():
    rng = np.random.default_rng(0)
    datasets = [w for name in ("train", "validation", "test", "suite") for w in ms.dataset(name)]
    generated = [ms.generate(rng, 12) for _ in range(10)]
    for workloads, sizes in ((datasets, FOR_DATASETS), (generated, FOR_FUNCTIONS)):
        most = np.max([needed(w, is_open) for w in workloads for is_open in (False, True)], 0)
        assert (most <= sizes).all()
    assert make(workload="train").observation_space == make(rules="open").observation_space
    env = make(workload=ms.generate, rules="open")
    assert env.reset(seed=0)[0] in env.observation_space


@pytest.mark.parametrize("liked", [["split"], ["cache", "split"], ["rfactor", "cache", "pack"]])
def test_a_policy_that_never_stops_stays_within_the_sizes_that_are_promised(liked):
    workload = ms.workload("matmul(m=4096, n=4096, k=4096)")
    sizes = ms.GraphObservation(*needed(workload, True))
    env, rng = make(workload=workload, rules="open", observation=sizes), np.random.default_rng(0)
    env.reset()
    while decision := env.decision:
        wanted = [decision.choices.index(each) for each in liked if each in decision.choices]
        seen, *_ = env.step(wanted[0] if wanted else random_action(env, rng, 0))
    assert seen["loops_mask"].sum() > 60


def test_a_workload_that_might_not_fit_is_refused_before_its_episode():
    large, env = chained_products(12), make(workload=SMALL, rules="open")
    env.reset()
    before = digest(answer(env, "split"))
    with pytest.raises(ms.InputError, match=r"GraphObservation\(stages=\d+, loops=") as error:
        env.reset(options={"workload": large})
    assert digest(env.observe()) == before
    advised = eval(str(error.value).split("observation=")[1].removesuffix(", or larger"))
    make(rules="open", observation=advised).reset(options={"workload": large})
    assert len(make(workload=large, rules="open").reset()[0]["loops"]) == 4 * 768
    with pytest.raises(ms.InputError, match="may need rows for"):
        make(observation=ms.GraphObservation(loops=8))
    for bad in (0, 1.5, "64", 2**30):
        with pytest.raises(ms.InputError, match="loops"):
            ms.GraphObservation(loops=bad)


def test_rules_that_outgrow_the_tables_get_an_error():
    def copies(draft):
        tensor = "A"
        for _ in range(60):
            tensor = draft.schedule.cache_read(tensor, "global", "C")

    with pytest.raises(ms.InputError, match=r"needs rows for 63 stages \(it has 48\)"):
        make(workload=SMALL, rules=[copies]).reset()


def test_copies_observe_alike_and_an_observation_is_the_callers_own():
    env = make(workload="SFM:0")
    env.reset(seed=0)
    expected = digest(seen := env.step(1)[0])
    for each in seen.values():
        each[...] = 1
    copies = env, env.fork(), copy.deepcopy(env), pickle.loads(pickle.dumps(env))
    assert {digest(each.observe()) for each in copies} == {expected}


def test_a_function_of_the_graph_enters_a_search():
    def last_choice(observation):
        return int(observation["choices_mask"].sum()) - 1

    agent = ms.agents.Actor(last_choice, observation="graph")
    board = ms.compare({"mine": agent}, SMALL, 2, seeds=1, reward="model", target="x86-avx2")
    assert "mine" in str(board)


def test_the_manual_explains_every_column():
    page = (Path(__file__).parents[3] / "docs/observations.md").read_text()
    names = {name.partition("=")[0] for each in COLUMNS.values() for name in each}
    assert not {name for name in names if f"`{name}`" not in page and f"`{name}=" not in page}
