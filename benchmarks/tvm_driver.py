"""Runs Apache TVM's MetaSchedule for the other scripts, in an interpreter that has TVM.

    tvm_driver.py tune CASE TRIALS FOLDER     tunes, and keeps the records and a summary in FOLDER
    tvm_driver.py serve CASE FOLDER           builds the best; times it for each line of input
    tvm_driver.py rates                       for each case named on a line of input, prints
                                              the candidates sampled and featurised a second

TVM's own definitions of the cases, its default space and its default search are used.
"""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import tvm
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.testing.te_workload import create_te_workload

FAILED_SECONDS = 1e9  # TVM's mark for a trial that gave no time


def host_target():
    cpu = str(tvm.target.codegen.llvm_get_system_cpu())
    cores = len(os.sched_getaffinity(0))
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": cores})


def program(case):
    family, _, number = case.partition(":")
    return create_te_workload(family, int(number))


def plain_build(module, target, _):
    """The default builder first imports every tensor intrinsic, which takes most of its time limit
    and changes no float32 kernel. Leaving that out is to TVM's advantage."""
    from tvm import driver

    return driver.build(module, target=target)


def tune(case, trials, folder):
    import tvm.s_tir.tensor_intrin

    folder = Path(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        work = Path(scratch, "work")
        work.mkdir()
        log = work / "database_tuning_record.json"
        clocks, finished, start = [], threading.Event(), time.perf_counter()

        def note_new_records():
            count = log.read_bytes().count(b"\n") if log.exists() else 0
            clocks.extend([time.perf_counter() - start] * (count - len(clocks)))

        def watch():
            while not finished.wait(1):
                note_new_records()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        builder = meta_schedule.builder.LocalBuilder(f_build=plain_build)
        meta_schedule.tune_tir(
            program(case), host_target(), str(work), int(trials), builder=builder, seed=1
        )
        wall = time.perf_counter() - start
        finished.set()
        watcher.join()
        note_new_records()
        runs = [float(np.mean(json.loads(line)[1][1])) for line in log.read_text().splitlines()]
        times = [each if each < FAILED_SECONDS else None for each in runs]
        summary = {"version": tvm.__version__, "wall": wall, "times": times, "clocks": clocks}
        (work / "summary.json").write_text(json.dumps(summary))
        work.rename(folder)


def serve(case, folder):
    function, target = program(case), host_target()
    database = meta_schedule.database.JSONDatabase(work_dir=folder)
    schedule = meta_schedule.tir_integration.compile_tir(database, function, target)
    module = tvm.driver.build(schedule.mod, target=target)
    rng = np.random.default_rng(0)
    arguments = [
        tvm.runtime.tensor(rng.standard_normal(tuple(map(int, each.shape)), np.float32))
        for each in meta_schedule.arg_info.ArgInfo.from_prim_func(function)
    ]
    print("ready", flush=True)
    for line in sys.stdin:
        bursts, seconds = json.loads(line)
        timer = module.time_evaluator("main", tvm.cpu(), 1, bursts, int(1000 * seconds))
        print(json.dumps(list(timer(*arguments).results)), flush=True)


def rates(count=300):
    for line in sys.stdin:
        context = meta_schedule.TuneContext(
            program(line.strip()), target=host_target(), space_generator="post-order-apply",
            search_strategy="replay-trace", num_threads=1, rand_state=1,
        )  # fmt: skip
        context.pre_tuning(count, count, context.generate_design_space())
        extractor, start = meta_schedule.feature_extractor.PerStoreFeature(), time.perf_counter()
        rows = extractor.extract_from(context, context.generate_measure_candidates())
        print("rate", len(rows) / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    {"tune": tune, "serve": serve, "rates": rates}[sys.argv[1]](*sys.argv[2:])
