"""The cost model on GPU targets. Times are estimated or made up, except those of data/gpu."""

import json
import math
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cli import fit as cli
from metaschedule.cost_model.features import rows as features
from metaschedule.cost_model.features.cuda import warp
from metaschedule.cost_model.features.cuda.features import LAUNCH_SECONDS, NAMES, VERSION
from metaschedule.cost_model.model import model_digest
from support import ROOT, made_up, packed, ptxas
from support.on_gpu import on_tensor_cores, threaded, with_shared_memory
from support.scramble import scrambled_for_gpu
from support.shapes import EVERY_SHAPE, HALVES, shape

A100 = ms.target("cuda:sm_80")
LARGE = "matmul(m=2048, n=2048, k=2048)"
SHORT_SUM = "matmul(m=2048, n=2048, k=1024)"  # short enough to need no totals


def launch(schedule, target=A100):
    """The features of its only launch."""
    found = dict(zip(NAMES, features.extract(schedule, target).row, strict=True))
    assert found["launches"] == 1
    return SimpleNamespace(**{k.removeprefix("launch_1."): v for k, v in found.items()})


def seconds(schedule, target=A100):
    return ms.CostModel(target).predict([schedule])[0]


def samples(workload, count, rules="default", target=A100):
    space, rng = ms.Space(workload, target, rules), np.random.default_rng(0)
    return [each for each in (space.sample(rng) for _ in range(count)) if not each.rejection]


def copy(index=lambda i: i, size=2**20, threads=256, vector=1):
    x = ms.placeholder((index(size - 1) + 1,), name="X")
    schedule = ms.Schedule(ms.Workload([x], [ms.compute((size,), lambda i: x[index(i)], name="Y")]))
    block, thread, lane = schedule["Y"].split("i", factors=[threads, vector])
    schedule["Y"].bind(block, "blockIdx.x")
    schedule["Y"].bind(thread, "threadIdx.x")
    schedule["Y"].vectorize(lane)
    return schedule


def transposed(padding=None):
    """Through a tile of 32 by 32 in shared memory, which is read down its columns."""
    schedule = ms.Schedule("transpose(shape=(1024, 1024))")
    result = schedule["Y"]
    rows, columns, row, column = result.tile(*result.loops, 32, 32)
    block = result.fuse(rows, columns)
    result.bind(block, "blockIdx.x")
    tile = schedule[schedule.cache_read("X", "shared", ["Y"])]
    tile.compute_at("Y", block)
    if padding is not None:
        tile.storage_align(tile.loops[0], 32, padding)
    for stage, (down, across) in ((result, (row, column)), (tile, tile.loops)):
        step, thread = stage.split(down, factor=8)
        stage.unroll(step)
        stage.bind(thread, "threadIdx.y")
        stage.bind(across, "threadIdx.x")
    return schedule


def product(workload=LARGE, each=4, threads=16, unrolled=True, buffers=1):
    """A square of threads, each with a square of results, and slices of 16 along the sum."""
    schedule = ms.Schedule(workload)
    stage = schedule["C"]
    i, j = (stage.split(loop, factors=[threads, each]) for loop in "ij")
    k = stage.split("k", factor=16)
    stage.reorder(i[0], j[0], i[1], j[1], *k, i[2], j[2])
    stage.bind(stage.fuse(i[0], j[0]), "blockIdx.x")
    stage.bind(i[1], "threadIdx.y")
    stage.bind(j[1], "threadIdx.x")
    for loop in (k[1], i[2], j[2]) if unrolled else ():
        stage.unroll(loop)
    for name in "AB":
        tile = schedule[schedule.cache_read(name, "shared", ["C"])]
        tile.compute_at("C", k[0])
        step, y, x, lane = tile.split(tile.fuse(*tile.loops), factors=[threads, threads, 4])
        tile.unroll(step)
        tile.bind(y, "threadIdx.y")
        tile.bind(x, "threadIdx.x")
        tile.vectorize(lane)
        if buffers > 1:
            tile.double_buffer(buffers)
    return schedule


@pytest.mark.parametrize(("stride", "sectors"), [(1, 4), (2, 8), (4, 16), (8, 32), (32, 32)])
def test_a_strided_read_takes_more_sectors(stride, sectors):
    found = launch(copy(lambda i: stride * i))
    assert (found.load_sectors, found.store_sectors) == (sectors, 4)
    assert found.coalescing == pytest.approx(8 / (sectors + 4))


def test_a_misaligned_read_takes_a_fifth_sector_in_some_warps_and_no_vector():
    assert 4 < launch(copy(lambda i: i + 1)).load_sectors <= 5
    assert launch(copy(lambda i: i + 1, vector=4)).load_bytes == 4
    whole = launch(copy(vector=4))
    assert (whole.load_bytes, whole.store_bytes, whole.load_sectors) == (16, 16, 16)


@pytest.mark.parametrize(("padding", "ways"), [(None, 32), (16, 16), (2, 2), (1, 1)])
def test_padding_removes_the_conflict_of_a_column(padding, ways):
    found = launch(transposed(padding))
    assert (found.load_conflicts, found.store_conflicts, found.coalescing) == (ways, 1, 1)


def test_a_padded_tile_is_the_quickest_transpose():
    direct = threaded("transpose(shape=(1024, 1024))", 256)
    assert 1.5 * seconds(transposed(1)) < min(seconds(transposed()), seconds(direct))


@pytest.mark.parametrize(
    ("address", "nbytes", "wavefronts", "ways"),
    [
        (lambda lane: 0, 4, 1, 1),
        (lambda lane: 2 * lane, 2, 1, 1),
        (lambda lane: 8 * lane, 8, 2, 1),
        (lambda lane: 16 * lane, 16, 4, 1),
        (lambda lane: 16 * (lane // 2), 16, 2, 1),
        (lambda lane: 32 * lane, 16, 8, 2),
    ],
)
def test_wide_requests_go_in_phases(address, nbytes, wavefronts, ways):
    found = warp.from_banks(list(map(address, range(32))), nbytes)
    assert (found.wavefronts, found.ways) == (wavefronts, ways)


@pytest.mark.parametrize(
    ("schedule", "blocks", "occupancy"),
    [
        (copy(threads=256), 8, 1),  # by threads
        (copy(threads=32), 32, 0.5),  # by blocks
        (with_shared_memory(16), 2, 1),
        (with_shared_memory(96), 1, 0.5),  # by shared memory
        (product(each=8, threads=32), 1, 0.5),  # by registers
    ],
)
def test_occupancy_is_limited_by_whatever_runs_out(schedule, blocks, occupancy):
    assert (launch(schedule).resident_blocks, launch(schedule).occupancy) == (blocks, occupancy)


def test_one_block_more_than_a_wave_costs_a_wave():
    full, over = (product(f"matmul(m={128 * n}, n=128, k=2048)", each=8) for n in (108, 109))
    assert (launch(full).waves, launch(full).wave_use) == (1 / launch(full).resident_blocks, 1)
    assert launch(over).wave_use == 109 / 216
    assert seconds(over) > 1.5 * seconds(full)
    assert launch(over, ms.target("cuda:sm_90")).wave_use == 109 / 132


def test_tensor_cores_beat_any_other_arithmetic():
    workload = "matmul(m=2048, n=2048, k=2048, dtype=float16)"
    tensorized, plain = on_tensor_cores(workload, "C"), product(workload, each=8)
    assert launch(tensorized).tensor_share > 0.99 and launch(plain).tensor_share == 0
    assert (launch(tensorized).load_conflicts, launch(tensorized).padding) == (1, 1)
    assert 4 * seconds(tensorized) < seconds(plain)


def test_accumulators_that_a_real_loop_indexes_are_in_local_memory():
    unrolled, rolled = product(), product(unrolled=False)
    assert (launch(unrolled).local_bytes, launch(rolled).local_bytes) == (0, 16 * 4)
    assert seconds(rolled) > 3 * seconds(unrolled)


def test_accumulators_spill_when_a_block_has_too_many_threads():
    even = "matmul(m=3072, n=2304, k=2048)"  # whole waves of either
    roomy, crowded = product(even, each=8), product(even, each=8, threads=32)
    assert launch(roomy).spilled == 0 and launch(crowded).spilled > 0
    assert launch(crowded).registers == 64 and seconds(crowded) > 1.3 * seconds(roomy)


def test_a_register_tile_shares_its_loads_and_reads_them_in_vectors():
    assert launch(product()).loads_per_update == (4 + 4) / 4 / 16
    assert launch(product()).shared_load_bytes == 16
    assert launch(product(each=1)).loads_per_update == 1 / 4 + 1
    assert seconds(product(each=1)) > 2 * seconds(product())


def test_a_pipeline_halves_the_barriers_and_hides_the_latency():
    few = "matmul(m=512, n=512, k=2048)"  # no other block fills a gap
    plain, ahead = product(few), product(few, buffers=3)
    assert (launch(plain).barriers, launch(plain).asynchronous) == (2 * 128 - 1, 0)
    assert (launch(ahead).barriers, launch(ahead).asynchronous) == (128, 1)
    assert launch(ahead).shared_bytes == 3 * launch(plain).shared_bytes
    assert seconds(ahead) < 0.8 * seconds(plain)


@pytest.mark.parametrize("each", [4, 8])
def test_each_block_draws_its_panels_from_l2(each):
    panels = 2 * 2048 // (16 * each)
    assert launch(product(each=each)).l2_bytes == pytest.approx(4 * 2048**2 * panels, rel=0.3)


def test_only_what_l2_cannot_hold_comes_from_memory():
    assert launch(copy(size=2**20)).memory_bytes == 0
    assert launch(copy(size=2**24)).memory_bytes == pytest.approx(2 * 4 * 2**24)


def test_idle_lanes_and_padding_are_counted():
    assert (launch(copy(threads=16)).lane_use, launch(copy()).lane_use) == (0.5, 1)
    assert launch(product("matmul(m=65, n=64, k=64)")).padding == 128 / 65


def test_divisions_in_an_address_cost_instructions():
    def indexing(schedule):
        cycles = (seconds(schedule) - LAUNCH_SECONDS) * A100.hertz
        return getattr(launch(schedule), "demand.indexing") * cycles

    assert indexing(copy(lambda i: i // 7 * 9 + i % 7)) > 2 * indexing(copy())


def test_each_launch_costs_its_overhead():
    assert seconds(threaded("softmax(m=2, n=2)")) > 2.5 * seconds(copy(size=4, threads=4))


def stack_and_registers(schedule):
    said = ptxas.report(ms.build(schedule, A100))
    return map(int, re.search(r"(\d+) bytes stack.*Used (\d+) registers", said, re.S).groups())


@pytest.mark.parametrize(
    "schedule",
    [
        product(SHORT_SUM),
        product(SHORT_SUM, each=8, buffers=2),
        product(SHORT_SUM, unrolled=False),
        on_tensor_cores("matmul(m=512, n=512, k=512, dtype=float16)", "C"),
    ],
)
def test_registers_and_local_memory_are_near_what_ptxas_says(schedule):
    stack, registers = stack_and_registers(schedule)
    assert launch(schedule).registers == pytest.approx(registers, rel=0.4)
    assert launch(schedule).local_bytes == stack


@pytest.mark.parametrize("unrolled", [True, False])
def test_the_features_leave_out_only_a_long_sums_two_copies_of_its_totals(unrolled):
    schedule = product(LARGE, unrolled=unrolled)
    found, (stack, _) = launch(schedule), stack_and_registers(schedule)
    assert stack == found.local_bytes + 2 * 4 * found.accumulators


def test_every_schedule_has_a_finite_row_and_is_no_quicker_than_the_roofline():
    rng = random.Random(0)
    for text in [*EVERY_SHAPE, *HALVES, LARGE]:
        target = rng.choice([A100, ms.target("cuda:sm_90")])
        drawn = [e for rules in ("default", "legacy") for e in samples(text, 1, rules, target)]
        scrambled = scrambled_for_gpu(text, rng, target)
        for schedule in (ms.Schedule(text), scrambled, *[each.schedule for each in drawn]):
            estimate, row = features.extract(schedule, target)
            assert target.roofline_seconds(schedule.workload) <= estimate < math.inf
            assert len(row) == len(NAMES) and np.isfinite(row).all()


def test_a_gather_is_taken_to_be_scattered():
    x, at = ms.placeholder((2**16,), name="X"), ms.placeholder((2**16,), "int32", "at")
    gather = ms.Workload([x, at], [ms.compute((2**16,), lambda i: x[at[i]], name="Y")])
    assert launch(threaded(gather, 256)).load_sectors == (32 + 4) / 2


def test_a_schedule_that_cannot_be_launched_takes_for_ever():
    assert seconds(copy(threads=2048)) == seconds(with_shared_memory(200)) == math.inf
    assert seconds(with_shared_memory(200), "cuda:sm_90") < math.inf


def test_the_estimate_changes_only_with_its_version():
    """If this fails, raise `gpu.features.VERSION`, and renew the numbers."""
    halves = on_tensor_cores("matmul(m=500, n=512, k=512, dtype=float16)", "C")
    found = [features.extract(each, A100) for each in (product(), transposed(), halves)]
    assert (VERSION, len(NAMES)) == (2, 91)
    assert [each.seconds for each in found] == pytest.approx(
        [1.1724270e-03, 1.0044900e-05, 6.1004574e-06]
    )
    assert [np.log1p(each.row).sum() for each in found] == pytest.approx(
        [117.84579, 72.32991, 83.69009]
    )


def true_seconds(candidates):
    """The analytic estimate, with a dislike of shared memory that must be learned."""
    tiled = np.array([each.decisions["C.shared_tiles"] for each in candidates])
    buffers = np.array([each.decisions.get("C.buffers", 1) for each in candidates])
    return ms.CostModel(A100).predict(candidates) * (1 + tiled) * buffers


def records(candidates):
    pairs = zip(candidates, true_seconds(candidates), strict=True)
    return [ms.Record.of(each, ms.Measurement("ok", float(t)), "default") for each, t in pairs]


def error(model):
    return np.log(model.predict(UNSEEN) / true_seconds(UNSEEN)).std()


UNSEEN = samples("matmul(m=768, n=640, k=512)", 40)
SEEN = records(samples("matmul(m=512, n=1024, k=512)", 80))


@pytest.fixture(scope="module")
def fitted():
    return ms.CostModel.fit(SEEN)


def published(split):
    if split == "test":
        return ms.held_out_records(split, A100)
    return ms.load_records(ROOT / f"data/gpu/{split}-v1-h100.json.xz")


def test_the_shipped_model_orders_held_out_times_better_than_the_estimate():
    """If it cannot be loaded, run `benchmarks/pretrained.py gpu-fit`."""
    groups = {}
    for record in published("test"):
        if record.rules == "default":
            groups.setdefault(record.workload, []).append(record)
    models, misses = (ms.CostModel.pretrained(A100), ms.CostModel(A100)), []
    for own in list(groups.values())[::6]:
        candidates = [ms.Candidate(record.schedule, record.target) for record in own[:16]]
        truth = [record.seconds for record in own[:16]]
        misses.append([np.log(model.predict(candidates) / truth).std() for model in models])
    shipped, estimate = np.mean(misses, 0)
    assert shipped < 0.85 * estimate


def test_the_shipped_model_has_seen_no_held_out_shape():
    held_out = [w for split in ("validation", "test", "suite") for w in ms.dataset(split)]
    held_out += [ms.workload("matmul(m=4096, n=4096, k=4096)")]
    held_out += {record.workload for record in published("test")}
    seen = {record.workload for record in published("train")}
    assert len(seen) > 400 and not set(map(shape, seen)) & set(map(shape, held_out))


def test_updates_and_fits_learn_what_the_estimate_misses(fitted):
    model = ms.CostModel(A100)
    before = error(model)
    model.update(SEEN)
    assert error(model) < 0.5 * before and error(fitted) < 0.75 * before
    assert fitted.target == A100


def test_a_saved_model_predicts_the_same(fitted, tmp_path):
    model = ms.CostModel(A100, fitted.prior)
    model.update(records(UNSEEN[:10]))
    model.save(tmp_path / "model.json")
    twin = ms.CostModel.load(tmp_path / "model.json")
    np.testing.assert_array_equal(*(m.predict_with_uncertainty(UNSEEN) for m in (twin, model)))
    assert model_digest(twin) == model_digest(model) != model_digest(fitted)


def test_trees_over_other_gpu_features_are_never_used(fitted, tmp_path):
    def loaded(**changes):
        fitted.save(path := tmp_path / "model.json")
        data = json.loads(path.read_text())
        data["prior"]["errors"]["base"] = packed(np.array([5.0]))
        path.write_text(json.dumps(data | {"prior": data["prior"] | changes}))
        return ms.CostModel.load(path)

    refitted = loaded(gpu_features=VERSION - 1)
    np.testing.assert_array_equal(refitted.predict(UNSEEN), fitted.predict(UNSEEN))
    with pytest.raises(ms.InputError, match="newer release"):
        loaded(gpu_features=VERSION + 1)
    once_shipped = loaded(gpu_features=VERSION - 1, records=None)
    assert once_shipped.prior is ms.CostModel.pretrained(A100).prior


def test_cpus_and_gpus_never_share_a_model(fitted, tmp_path):
    on_cpu = made_up.samples("matmul(m=64, n=64, k=64)", 8)
    cpu, cpu_records = ms.CostModel.pretrained(made_up.TARGET), made_up.records(on_cpu)
    cpu.save(tmp_path / "cpu.json")
    for attempt, message in [
        (lambda: cpu.predict([on_cpu[0], UNSEEN[0]]), "is for CPUs"),
        (lambda: fitted.predict([UNSEEN[0], on_cpu[0]]), "is for GPUs"),
        (lambda: cpu.update([*cpu_records, SEEN[0]]), "is for CPUs"),
        (lambda: ms.CostModel.fit(SEEN + cpu_records), "both CPUs and GPUs"),
        (lambda: ms.CostModel.fit(cpu_records, A100), "fitted to CPU records"),
        (lambda: ms.CostModel(made_up.TARGET, fitted.prior), "fitted to GPU records"),
        (lambda: made(target=A100, cost_model=tmp_path / "cpu.json"), "is for CPUs"),
        (lambda: made(target=made_up.TARGET, cost_model=fitted), "is for GPUs"),
    ]:
        with pytest.raises(ms.InputError, match=message):
            attempt()
    assert not cpu.records


def made(**options):
    return gym.make("MetaSchedule-v0", reward="model", **options)


def test_the_command_fits_gpu_records(fitted, tmp_path):
    failed = replace(SEEN[0], status="crash", seconds=math.inf)
    ms.save_records(source := tmp_path / "records.json", [failed, *SEEN])
    with pytest.raises(ms.InputError, match="is for CPU records"):
        cli.fit([source], tmp_path / "model.json", shipped=True)
    cli.fit([source], tmp_path / "model.json")
    loaded = ms.CostModel.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(UNSEEN), fitted.predict(UNSEEN))
