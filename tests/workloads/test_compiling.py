"""The compiler's entry points take strings, and hand back the public classes."""

import copy
import pickle

import numpy as np

import metaschedule as ms

PRODUCT = "matmul(m=8, n=8, k=8)"


def test_every_schedule_that_a_user_gets_is_of_the_public_class():
    candidate = ms.Space(PRODUCT, "x86-avx2").sample(np.random.default_rng(0))
    own, trace = ms.Schedule(PRODUCT), candidate.schedule.trace.to_json()
    kernel = ms.build(PRODUCT, "x86-avx2")
    found = [
        candidate.schedule,
        ms.Schedule.from_json(PRODUCT, trace),
        ms.Record(own.workload, kernel.target, trace, "ok", 1e-6).schedule,
        kernel.schedule,
        pickle.loads(pickle.dumps(kernel)).schedule,
        pickle.loads(pickle.dumps(candidate.schedule)),
        own.copy(),
        copy.deepcopy(own),
    ]
    assert {type(each) for each in found} == {ms.Schedule}
