"""Compact forms, bounds and legality against those of `codegen.affine` and `codegen.schedule`.

The marked functions run here as plain Python. `tests/common/test_native.py` shows that compiling
keeps their meaning, and `tests/envs/space/test_compiled.py` runs them compiled.
"""

import random

import pytest

import metaschedule as ms
from metaschedule.codegen import affine
from metaschedule.codegen.compact import bounds, export, forms, names, primitives
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.schedule.stage import Attachment
from support import fuzzed

TARGET = ms.target("x86-avx2")
MOVES_OF_RULES = (
    "split", "fuse", "reorder", "tile", "compute_at", "reverse_compute_at", "attach_all_producers",
    "attach_all_consumers", "compute_inline", "cache_read", "cache_write", "rfactor",
    "transform_layout",
)  # fmt: skip


@pytest.fixture
def exported(monkeypatch):
    """Gives a function that makes a schedule's compact graph of Python objects, with no images."""
    monkeypatch.setattr(export, "image", lambda value: value)
    monkeypatch.setattr(export, "definition_of", export.compact_definition)
    for name, value in vars(export).items():
        if hasattr(value, "cache_clear"):
            monkeypatch.setattr(export, name, value.__wrapped__)
    return lambda schedule: export.graph_of(schedule.nests, TARGET).copy()


def spelled(form, levels=None):
    """A compact form, or an `Affine` whose variables have these levels, as plain values."""
    terms = form.terms.items() if levels else [(each.atom, each.k) for each in form.terms]

    def atom(each):
        if getattr(each, "arg", None) is not None:
            return spelled(each.arg, levels), each.by, each.is_quotient, each.hi
        return each.innermost if levels is None else levels[each], each.hi

    return form.const, frozenset((atom(each), k) for each, k in terms)


def random_forms(rng, variables, levels):
    """The same random expression, as an `Affine` and as a compact form."""
    pairs = [(affine.of(each), forms.variable(levels[each], each.extent)) for each in variables]
    for _ in range(rng.randint(1, 8)):
        (one, compact), (other, addend) = rng.choice(pairs[-3:]), rng.choice(pairs)
        scale, shift = rng.choice([-3, -1, 1, 1, 2, 4, 6, 16]), rng.randint(-9, 9)
        made = one.plus(other, scale) + shift, compact.plus(addend, scale).shifted(shift)
        if rng.random() < 0.6:
            by, which = rng.choice([2, 3, 4, 6, 8, 12]), rng.randrange(2)
            made = made[0].divmod(by)[which], forms.divided(made[1], by)[which]
        pairs.append(made)
    return pairs[-1]


def test_forms_simplify_as_affine_forms_do():
    rng, by_key = random.Random(0), {}
    for _ in range(1500):
        loops = [affine.Var(f"i{n}", rng.choice([2, 3, 4, 8, 30])) for n in range(3)]
        axes = [affine.Var(f"x{n}", rng.choice([5, 16, 64])) for n in range(2)]
        levels = {var: n for n, var in enumerate(loops)} | {axes[0]: -1, axes[1]: -2}
        index, compact_index = random_forms(rng, axes, levels)
        point, compact_point = zip(*[random_forms(rng, loops, levels) for _ in axes], strict=True)
        form, compact, depth = point[0], compact_point[0], rng.randrange(4)
        start, extent = form.sweep(set(loops[depth:]))
        assert (compact.lo, compact.hi, compact.size) == (form.lo, form.hi, form.size)
        assert forms.swept(compact, depth)[1] == extent
        for level, loop in enumerate(loops):
            stride = form.stride(loop)
            assert compact.stride(level) == (forms.UNEVEN if stride is None else stride)
        for one, other in [
            (form, compact),
            (start, forms.swept(compact, depth)[0]),
            (affine.reduced(form), forms.reduced(compact)),
            (affine.flatten(form.divmod(4), [9, 4]),
             forms.flattened(forms.divided(compact, 4), [9, 4])),
            (index.substitute(dict(zip(axes, point, strict=True))),
             forms.substituted(compact_index, compact_point)),
        ]:  # fmt: skip
            assert spelled(other) == spelled(one, levels)
            assert by_key.setdefault(other.key, spelled(other)) == spelled(other)
    assert len(set(by_key.values())) == len(by_key) > 3000  # keys are equal just when forms are


@pytest.mark.parametrize("seed", range(3))
def test_bounds_are_those_of_the_schedule(exported, seed):
    rng, attached, guarded = random.Random(seed), 0, 0
    for _ in range(100):
        schedule = fuzzed.schedule(rng)
        graph = exported(schedule)
        for stage, nest in zip(graph.stages, schedule.nests.all(), strict=True):
            found, loops = bounds.nest_of(graph, stage), [*nest.outer, *nest.loops]
            levels = {var: n for n, (var, _) in enumerate(loops)}
            axes = nest.stage.definition.axes + nest.stage.definition.reduce_axes
            assert [each.extent for each in found.loops] == [var.extent for var, _ in loops]
            assert found.region.extents == list(nest.region.extents)
            written = [spelled(each, levels) for each in nest.stored_at]
            assert [*map(spelled, bounds.stored_at(found))] == written
            for compact, form in zip(found.point, map(nest.point.get, axes), strict=True):
                assert nest.host or [each.k for each in compact.terms] == [*form.terms.values()]
            assert bounds.guard_count(found) == len(nest.guards)
            (box, depth), buffer = (
                bounds.storage(graph, stage),
                schedule.nests.storage(nest.stage.name),
            )
            assert (box.extents, depth) == (list(buffer.box.extents), len(buffer.outer))
            attached, guarded = attached + bool(nest.host), guarded + bool(nest.guards)
    assert attached > 40 and guarded > 40


@pytest.mark.parametrize("seed", range(3))
def test_a_stage_may_go_just_where_a_schedule_lets_it(exported, seed):
    rng, verdicts = random.Random(seed), []
    for _ in range(80):
        schedule = fuzzed.schedule(rng, MOVES_OF_RULES)
        real, graph = schedule.graph, exported(schedule)
        pairs = list(zip(real.stages.values(), graph.stages, strict=True))
        for stage, compact in [each for each in pairs if not each[0].attachment]:
            if not graph.has_guests(compact):
                allowed = legality.is_legal(placement.inline, real, stage)
                assert (primitives.inlined(graph, compact) is not None) == allowed
            for host, compact_host in pairs:
                for depth, loop in enumerate(host.loops, 1):
                    for after in (False, True):
                        place = Attachment(host.name, loop.name, after)
                        allowed = legality.is_legal(placement.attach, real, stage, place)
                        found = primitives.can_attach(graph, compact, compact_host, depth, after)
                        assert found == allowed, f"{stage.name} at {place}:\n{schedule}"
                        verdicts.append((after, allowed))
    assert all(verdicts.count((after, True)) > 50 for after in (False, True))


def test_names_that_differ_have_different_keys_however_they_are_joined():
    stems = ["", "\0", "i", "j", "ij", "ji", "A", "A.global", "é", "名前", "i_0", "i_1", "ax"]
    texts = {}
    for stem in stems:
        for number in range(300):
            for end in stems:
                name = names.join(names.numbered(names.word(stem), number), names.word(end))
                text = (f"{stem}_{number}" if number else stem) + end
                assert name.key == names.word(text).key
                assert texts.setdefault(name.key, text) == text
