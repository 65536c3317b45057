"""PyTorch's and other libraries' tensors as a kernel's arguments."""

import numpy as np
import pytest
import torch

import metaschedule as ms

WORKLOAD = "matmul(m=6, n=6, k=6, constant=B)"


class Foreign:
    """It has DLPack and nothing else, in the form from before 1.0."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.fixture(scope="module")
def kernel():
    return ms.build(WORKLOAD)


@pytest.fixture
def operands():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 6, 6)).astype("f")
    return a, b, a @ b


def addresses_in_calls(callable_, monkeypatch):
    """Those of the arrays with which its machine code has run."""
    seen, call = [], callable_._entry.call

    def watched(arrays):
        if ran := call(arrays):
            seen.append([array.ctypes.data for array in arrays])
        return ran

    monkeypatch.setattr(callable_._entry, "call", watched)
    return seen


@pytest.mark.parametrize("wrap", [torch.from_numpy, Foreign])
def test_the_code_runs_on_the_tensors_own_memory(kernel, operands, wrap, monkeypatch):
    a, b, expected = operands
    bound = kernel.bind(wrap(b))
    for function, arrays in ((kernel, [a, b]), (bound, [a])):
        seen, result = addresses_in_calls(function, monkeypatch), np.zeros_like(expected)
        out = wrap(result)
        assert function(*map(wrap, arrays), out=out) is out
        assert np.array_equal(result, expected)
        assert seen[0][-len(arrays) - 1 :] == [each.ctypes.data for each in (*arrays, result)]


def test_strided_overlapping_and_negated_tensors_are_right(kernel, operands):
    a, b, expected = map(torch.from_numpy, operands)
    wide = torch.zeros(6, 12)
    kernel(a.T.contiguous().T, b, out=wide[:, ::2])
    assert torch.equal(wide[:, ::2], expected) and not wide[:, 1::2].any()
    assert np.array_equal(kernel(a[:1].expand(6, 6), b), expected[:1].expand(6, 6))
    assert np.array_equal(kernel(torch.complex(b, a).conj().imag, b), -expected)
    assert torch.equal(kernel(a, b, out=a), expected)


def test_parameters_are_read_where_they_are(kernel, operands, monkeypatch):
    a, b, expected = operands
    weight, seen = torch.nn.Parameter(torch.tensor(b)), addresses_in_calls(kernel, monkeypatch)
    assert np.array_equal(kernel(a, weight), expected) and seen[0][1] == weight.data_ptr()
    assert np.array_equal(kernel.bind(weight)(a), expected)
    assert np.array_equal(kernel.workload.reference(a, weight), expected)


def test_a_backward_pass_notices_that_its_tensor_was_written(kernel, operands):
    a, b, expected = operands
    out = torch.ones(6, 6)
    loss = (torch.ones(6, 6, requires_grad=True) * out).sum()
    kernel(a, b, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert np.array_equal(kernel(a, b, out=torch.empty(6, 6)), expected)


def test_specialized_and_cuda_kernels_take_them(operands):
    a, b, expected = operands
    sized = ms.specialize(lambda n: f"matmul({n}, {n}, {n})", [5, 6], [lambda s: None])
    assert np.array_equal(sized(Foreign(a), torch.from_numpy(b)), expected)
    candidate, out = (
        ms.Space(WORKLOAD, "cuda:sm_80").sample(np.random.default_rng(0)),
        torch.zeros(6, 6),
    )
    assert ms.build(candidate, candidate.target).emulate(Foreign(a), b, out=out) is out
    assert np.array_equal(out, expected)


def test_unfit_tensors_are_named_and_nothing_is_written(kernel, operands):
    a, b, _ = map(torch.from_numpy, operands)
    out, frozen = torch.zeros(6, 6), np.zeros((6, 6), "f")
    frozen.flags.writeable = False
    freed = torch.ones(6, 6)
    freed.untyped_storage().resize_(0)

    class Frozen(Foreign):
        def __dlpack__(self, **options):
            return self._array.__dlpack__(**options)

    for given, target, message in [
        (b.double(), out, "input B must have dtype float32, got float64"),
        (b[1:], out, r"input B must have shape \(6, 6\), got \(5, 6\)"),
        (b.bfloat16(), out, "input B must be .* dtype that NumPy has; got .*torch.bfloat16"),
        (b.to("meta"), out, "input B must be .* in the CPU's memory.*device meta"),
        (b.to_sparse(), out, "input B must be a dense tensor"),
        (b, torch.nn.Parameter(out), "output C requires a gradient"),
        (freed, out, "input B has no memory of its own"),
        (b, freed, "output C has no memory of its own"),
        (b, out[:1].expand(6, 6), "output C is broadcast"),
        (b, out.view(-1)[:11].unfold(0, 6, 1), "output C .* its elements overlap"),
        (b, torch.complex(a, a).conj().imag, "output C is a negated view"),
        (b, Frozen(frozen), "output C is read-only"),
    ]:
        with pytest.raises(ms.InputError, match=message):
            kernel(a, given, out=target)
    assert not out.any() and not frozen.any()


class Copying(Foreign):
    """It follows DLPack 1.0: it copies if it may, and refuses if it may not."""

    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("a copy is needed")
        return self._array.__dlpack__(copy=True, **options)


class CopyingBefore1(Foreign):
    def __dlpack__(self, stream=None):
        return self._array.copy().__dlpack__()


class IgnoringTheOption(Foreign):
    def __dlpack__(self, copy=None, **options):
        return self._array.copy().__dlpack__(**options)


class Staging(Foreign):
    """Each export fills the same buffer, so that its address gives nothing away."""

    def __dlpack__(self, stream=None):
        staged = vars(self).setdefault("staged", np.empty_like(self._array))
        staged[...] = self._array
        return staged.__dlpack__()


class CopyingWhatIsReadOnly(Foreign):
    def __dlpack__(self, **options):
        frozen = self._array.view()
        frozen.flags.writeable = False
        return frozen.__dlpack__(**options) if options else frozen.copy().__dlpack__()


class CopyingTensor(torch.Tensor):
    def __dlpack__(self, **options):
        return self.as_subclass(torch.Tensor).clone().__dlpack__(**options)


@pytest.mark.parametrize(
    "wrap",
    [
        Copying,
        CopyingBefore1,
        IgnoringTheOption,
        Staging,
        CopyingWhatIsReadOnly,
        lambda array: torch.from_numpy(array).as_subclass(CopyingTensor),
    ],
)
def test_a_copy_is_read_but_is_refused_as_an_output(kernel, operands, wrap):
    a, b, expected = operands
    assert np.array_equal(kernel(wrap(a), b), expected)
    on_gpu = ms.build(
        ms.Space(WORKLOAD, "cuda:sm_80").sample(np.random.default_rng(0)), "cuda:sm_80"
    )
    out = np.zeros_like(expected)
    for call, inputs in ((kernel, [a, b]), (kernel.bind(b), [a]), (on_gpu.emulate, [a, b])):
        with pytest.raises(ms.InputError, match=r"output C cannot be written.* hands over a copy"):
            call(*inputs, out=wrap(out))
    assert not out.any()


class CopyingUnlessForbidden(Foreign):
    def __dlpack__(self, copy=None, **options):
        return self._array.__dlpack__(copy=copy is not False, **options)


class LackingTheOption(Foreign):
    def __dlpack__(self, copy=None, **options):
        if copy is not None:
            raise NotImplementedError("copy")
        return self._array.__dlpack__(**options)


class OneCapsule(Foreign):
    def __dlpack__(self, stream=None):
        return vars(self).setdefault("capsule", self._array.__dlpack__())


@pytest.mark.parametrize("wrap", [Foreign, CopyingUnlessForbidden, LackingTheOption, OneCapsule])
def test_a_producer_that_can_share_its_memory_is_written(kernel, operands, wrap):
    a, b, expected = operands
    wide, scalar = np.zeros((6, 12), "f"), np.zeros((), "f")
    kernel(a, b, out=wrap(wide[::-1, ::2]))
    assert np.array_equal(wide[::-1, ::2], expected) and not wide[:, 1::2].any()
    ms.build("einsum('ij->', (6, 6))")(a, out=wrap(scalar))
    assert scalar == a.sum()
    kernel(a, b, out=wrap(a))
    assert np.array_equal(a, expected)
