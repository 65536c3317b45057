"""A target is plain data, and its stored form does not change."""

import json
from dataclasses import replace

import pytest

import metaschedule as ms
from metaschedule.cost_model.records.stored import target_from_json, target_to_json

STORED_H100 = {
    "arch": "nvptx64", "bytes_per_second": 3.35e12, "caches": [233472, 232448, 52428800],
    "capability": 90, "cores": 132, "cpu": "sm_90", "device": "H100", "features": [],
    "hertz": 1.83e9, "multiply_adds": 128, "name": "cuda:sm_90", "registers": 255,
    "resident_threads": 2048, "tensor_multiply_adds": 2048, "vector_bytes": 16, "vector_pipes": 2,
}  # fmt: skip


def test_a_gpu_is_stored_under_the_keys_that_earlier_files_have():
    target = ms.target("cuda:sm_90")
    assert target_to_json(target) == json.dumps(STORED_H100)
    assert target_from_json(json.dumps(STORED_H100)) == target


def test_only_a_cpu_has_cores_and_caches():
    cpu, gpu = replace(ms.target("cpu"), cores=1), ms.target("cuda:sm_90")
    assert isinstance(cpu, ms.Target) and isinstance(gpu, ms.Target)
    assert (cpu.parallel_units, gpu.parallel_units) == (1, 132)
    with pytest.raises(TypeError, match="cores"):
        replace(gpu, cores=1)
