from metaschedule.codegen.errors import Error, InputError, ScheduleError
from metaschedule.codegen.kernel import Kernel, build
from metaschedule.codegen.language.expr import (
    erf,
    exp,
    if_then_else,
    log,
    maximum,
    minimum,
    sqrt,
    tanh,
)
from metaschedule.codegen.language.tensor import Tensor, compute, placeholder, reduce_axis
from metaschedule.codegen.language.tensor import reduce_max as max
from metaschedule.codegen.language.tensor import reduce_min as min
from metaschedule.codegen.language.tensor import reduce_sum as sum
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.envs.workloads import workload
from metaschedule.envs.operators.linear import einsum
