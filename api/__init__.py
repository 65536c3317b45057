"""Tensor program scheduling as a Gymnasium environment. Importing registers its ids."""

from metaschedule import rules
from metaschedule.codegen.backends import as_target as target
from metaschedule.codegen.cuda.emulator.memory import KernelFault
from metaschedule.codegen.cuda.runtime import DeviceError
from metaschedule.codegen.kernel import Binding, Kernel
from metaschedule.codegen.language.expr import (
    cos,
    erf,
    exp,
    expm1,
    if_then_else,
    log,
    log1p,
    maximum,
    minimum,
    sin,
    sqrt,
    tanh,
)
from metaschedule.codegen.language.recurrence import scan
from metaschedule.codegen.language.reducers import reducer
from metaschedule.codegen.language.tensor import Tensor, compute, placeholder, reduce_axis
from metaschedule.codegen.language.tensor import reduce_max as max
from metaschedule.codegen.language.tensor import reduce_min as min
from metaschedule.codegen.language.tensor import reduce_sum as sum
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import Error, InputError, ScheduleError
from metaschedule.comparing.compare import compare
from metaschedule.comparing.entrants import Entrant
from metaschedule.cost_model.features.rows import feature_matrix
from metaschedule.cost_model.held_out import held_out_records
from metaschedule.cost_model.measuring.measure import MeasurementError, measure
from metaschedule.cost_model.model import CostModel
from metaschedule.cost_model.records.archive import load_records, save_records
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import Measurement, Record
from metaschedule.deploying.best import best_kernel
from metaschedule.deploying.export_model import export_model
from metaschedule.deploying.network import Network
from metaschedule.deploying.specialize import specialize
from metaschedule.envs.graph.observer import GraphObservation
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Decision
from metaschedule.envs.space.space import Space
from metaschedule.envs.specs import register as _register
from metaschedule.envs.tables.names import table_tasks
from metaschedule.envs.tables.table import Table
from metaschedule.envs.tools.demonstrations import demonstration
from metaschedule.envs.tools.schedule_tools import ScheduleTools
from metaschedule.evaluating import evaluate_model
from metaschedule.report import write_report
from metaschedule.tabulating.tabulate import make_table
from metaschedule.tuning.calibrate import calibrate
from metaschedule.tuning.collect import collect
from metaschedule.tuning.results import TasksResult, TuneResult
from metaschedule.tuning.tune import tune, tune_tasks
from metaschedule.workloads.compiling import Schedule, TensorIntrinsic, build
from metaschedule.workloads.generator import generate
from metaschedule.workloads.names import as_workload as workload
from metaschedule.workloads.names import dataset
from metaschedule.workloads.onnx import tasks_from_onnx
from metaschedule.workloads.operators.linear import einsum
from metaschedule.workloads.operators.registry import operator
from metaschedule.workloads.tasks import Task

__all__ = [
    "Binding", "Candidate", "CostModel", "Database", "Decision", "DeviceError", "Entrant", "Error",
    "GraphObservation", "InputError", "Kernel", "KernelFault", "Measurement", "MeasurementError",
    "Network", "Record", "Schedule", "ScheduleError", "ScheduleTools", "Space", "Table", "Target",
    "Task", "TasksResult", "Tensor", "TensorIntrinsic", "TuneResult", "Workload", "best_kernel",
    "build", "calibrate", "collect", "compare", "compute", "cos", "dataset", "demonstration",
    "einsum", "erf", "evaluate_model", "exp", "expm1", "export_model", "feature_matrix", "generate",
    "held_out_records", "if_then_else", "load_records", "log", "log1p", "make_table", "max",
    "maximum", "measure", "min", "minimum", "operator", "placeholder", "reduce_axis", "reducer",
    "rules", "save_records", "scan", "sin", "specialize", "sqrt", "sum", "table_tasks", "tanh",
    "target", "tasks_from_onnx", "tune", "tune_tasks", "workload", "write_report",
]  # fmt: skip

_register(
    "MetaSchedule-v0",
    "metaschedule.envs.schedule_env:MetaScheduleEnv",
    default_reward="hybrid",
    vector_entry_point="metaschedule.envs.vector_env:MetaScheduleVectorEnv",
)
_register(
    "MetaScheduleTasks-v0",
    "metaschedule.tuning.tasks_env:MetaScheduleTasksEnv",
    default_reward="model",
)
_register(
    "MetaScheduleTable-v0",
    "metaschedule.envs.table_env:TableEnv",
    default_reward="model",  # it takes no `reward`, and is as repeatable as that one
    vector_entry_point="metaschedule.envs.table_vector_env:TableVectorEnv",
)
