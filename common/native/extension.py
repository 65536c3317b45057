"""Teaches Numba about compiled classes and arena lists. Only the builder's process imports this,
since it replaces Numba's own lists."""

from __future__ import annotations

import inspect
import operator
import typing
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any

from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.core.cpu import CPUContext
from numba.core.datamodel import models, register_default
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion
from numba.core.typing import templates
from numba.core.typing.typeof import typeof_impl

from metaschedule.common.native import marks, memory
from metaschedule.common.native.image import Image

I64 = ir.IntType(64)
Lowering = Callable[..., Any]  # of (context, builder, signature, arguments)


class Object(types.Type):  # type: ignore[misc]
    """The address of an instance of a compiled class. It is 0 for `None`."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        super().__init__(f"{kind.__module__}.{kind.__name__}")

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if other == types.none else None

    def unify(self, context: Any, other: Any) -> Any:
        return self if other == types.none else None


@register_default(Object)
@register_default(types.List)
class _Address(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, I64)


@register_default(types.ListIter)
class _Cursor(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        members = [("values", types.int64), ("index", types.EphemeralPointer(types.int64))]
        super().__init__(manager, kind, members)


def type_of(annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return types.CPointer(getattr(types, arguments[1]))
    if origin is list:
        return types.List(type_of(arguments[0]))
    if origin is tuple:
        return types.Tuple([type_of(each) for each in arguments])
    if origin in (UnionType, typing.Union):
        return type_of(arguments[0])
    plain = {int: types.int64, float: types.float64, bool: types.boolean, NoneType: types.none}
    return plain.get(annotation) or Object(annotation)


@cache
def hints(owner: Any) -> dict[str, Any]:
    found = typing.get_type_hints(owner, include_extras=True)
    return {name: type_of(each) for name, each in found.items()}


@cache
def signature_of(function: Any) -> Any:
    given, known = inspect.signature(function), hints(function)
    if isinstance(function, type):
        known = known | {"return": Object(function)}
    elif "self" in given.parameters:
        known = known | {"self": Object(function.__globals__[function.__qualname__.split(".")[0]])}
    made = templates.signature(known["return"], *[known[name] for name in given.parameters])
    return made.replace(pysig=given)


def symbol_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def to_word(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.PointerType):
        return builder.ptrtoint(value, I64)
    return builder.zext(value, I64) if value.type == ir.IntType(1) else builder.bitcast(value, I64)


def from_word(context: Any, builder: Any, kind: Any, word: Any) -> Any:
    wanted = context.get_value_type(kind)
    if isinstance(wanted, ir.PointerType):
        return builder.inttoptr(word, wanted)
    return builder.trunc(word, wanted) if kind == types.boolean else builder.bitcast(word, wanted)


def _word_at(builder: Any, address: Any, position: Any) -> Any:
    index = I64(position) if isinstance(position, int) else position
    return builder.gep(builder.inttoptr(address, I64.as_pointer()), [index])


def attempt(context: Any, builder: Any, function: Any, arguments: Any) -> tuple[Any, Any]:
    """Calls a compiled function. Returns its status and its result."""
    wanted, convention = signature_of(function), context.call_conv
    kind = convention.get_function_type(wanted.return_type, wanted.args)
    declared = cgutils.get_or_insert_function(builder.module, kind, symbol_of(function))
    status, result = convention.call_function(
        builder, declared, wanted.return_type, wanted.args, arguments
    )
    return status, result


def _call(context: Any, builder: Any, function: Any, *arguments: Any) -> Any:
    status, result = attempt(context, builder, function, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return result


def call_c(builder: Any, name: str, *arguments: Any) -> Any:
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _constant(builder: Any, value: Any) -> Any:
    if value is None:
        return I64(0)
    image, module = Image(value, keeps_words=True), builder.module
    kind = ir.ArrayType(I64, len(image.words))
    data = ir.GlobalVariable(module, kind, module.get_unique_name("constant"))
    words = [I64(int(word)) for word in image.words]
    for at in image.pointers:
        words[at] = data.gep([I64(0), I64(image.words[at] // memory.WORD)]).ptrtoint(I64)
    data.initializer, data.global_constant, data.linkage = kind(words), True, "private"
    return builder.ptrtoint(data, I64)


def _get_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    values, index = arguments
    if isinstance(signature.args[1], types.SliceType):
        parts = context.make_helper(builder, signature.args[1], index)
        return _call(context, builder, memory.sliced, values, parts.start, parts.stop, parts.step)
    item = _word_at(builder, _call(context, builder, memory.place, values, index), 0)
    return from_word(context, builder, signature.return_type, builder.load(item))


def _set_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    values, index, item = arguments
    address = _call(context, builder, memory.place, values, index)
    builder.store(to_word(builder, item), _word_at(builder, address, 0))
    return context.get_dummy_value()


def _iterate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    cursor = context.make_helper(builder, signature.return_type)
    cursor.values, cursor.index = arguments[0], cgutils.alloca_once_value(builder, I64(0))
    return cursor._getvalue()


def _next(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    cursor = context.make_helper(builder, signature.args[0], arguments[0])
    index = builder.load(cursor.index)
    remains = builder.icmp_signed("<", index, builder.load(_word_at(builder, cursor.values, 0)))
    result.set_valid(remains)
    with builder.if_then(remains):
        items = builder.load(_word_at(builder, cursor.values, 2))
        word = builder.load(_word_at(builder, items, index))
        result.yield_(from_word(context, builder, signature.args[0].yield_type, word))
        builder.store(builder.add(index, I64(1)), cursor.index)


def _calling(function: Any, *defaults: int) -> Lowering:
    """Lowers an operation on lists to a function of `memory`, which takes and gives words."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = [*[to_word(builder, each) for each in arguments], *map(I64, defaults)]
        result = _call(context, builder, function, *words[: len(signature_of(function).args)])
        kind = signature.return_type
        if kind == types.boolean:
            return builder.icmp_signed(">=", result, I64(0))
        return result if kind == types.none else from_word(context, builder, kind, result)

    return lower


def _length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_word_at(builder, arguments[0], 0))


def _comparing(sign: str) -> Lowering:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = [each if each.type == I64 else I64(0) for each in (*arguments, I64(0))]
        return builder.icmp_signed(sign, *words[:2])

    return lower


def _choosing(sign: str) -> Lowering:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = arguments
        compare = builder.icmp_signed if first.type == I64 else builder.fcmp_ordered
        return builder.select(compare(sign, second, first), second, first)

    return lower


def _of_two_numbers(first: Any, second: Any) -> Any:
    kind = types.float64 if types.float64 in (first, second) else types.int64
    return kind(kind, kind)


def _construct(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = _call(context, builder, memory.allocate, I64(len(arguments)))
    for position, value in enumerate(arguments):
        builder.store(to_word(builder, value), _word_at(builder, address, position))
    return address


def _floats(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    count = I64(len(fields(signature.args[0].kind)))
    return _construct(context, builder, signature, [count, count, arguments[0]])


def _completes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    status, _ = attempt(context, builder, signature.args[0].typing_key, arguments[1:])
    return builder.not_(status.is_error)


def _random_share(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """NumPy's `bitgen_t` starts with its state and three functions, the last of them for floats."""
    state, function = (builder.load(_word_at(builder, arguments[0], n)) for n in (0, 3))
    kind = ir.FunctionType(ir.DoubleType(), [I64])
    return builder.call(builder.inttoptr(function, kind.as_pointer()), [state])


def _prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address, flags = builder.inttoptr(arguments[0], cgutils.voidptr_t), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [address.type, flags, flags, flags])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, flags(1), flags(3), flags(1)])  # data, to write and to keep
    return context.get_dummy_value()


def _claim(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    earlier = builder.atomic_rmw("xchg", _word_at(builder, arguments[0], 0), I64(1), "monotonic")
    return builder.icmp_signed("==", earlier, I64(0))


def _this_thread(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return call_c(builder, "this_thread")


_OF_LISTS: dict[Any, Lowering] = {
    len: _length,
    bool: lambda c, b, s, a: b.icmp_signed("!=", _length(c, b, s, a), I64(0)),
    operator.getitem: _get_item,
    operator.setitem: _set_item,
    operator.contains: _calling(memory.find),
    operator.add: _calling(memory.joined),
    operator.mul: _calling(memory.repeated),
    operator.not_: lambda c, b, s, a: b.icmp_signed("==", _length(c, b, s, a), I64(0)),
    "getiter": _iterate,
    "iternext": imputils.iternext_impl(imputils.RefType.UNTRACKED)(_next),
    "list.append": _calling(memory.append),
    "list.index": _calling(memory.position_of),
    "list.pop": _calling(memory.pop, -1),
}
_OF_OBJECTS = {
    bool: _comparing("!="),
    operator.not_: _comparing("=="),
    operator.is_: _comparing("=="),
    operator.is_not: _comparing("!="),
}
_OF_FUNCTIONS: dict[Any, Lowering] = {
    marks.empty: lambda c, b, s, a: _call(c, b, memory.new_list, I64(0)),
    marks.blanks: lambda c, b, s, a: _call(c, b, memory.zeros, a[1]),
    marks.cast: lambda c, b, s, a: from_word(c, b, s.return_type, to_word(b, a[1])),
    marks.floats: _floats,
    marks.completes: _completes,
    memory.this_thread: _this_thread,
    memory.random_share: _random_share,
    memory.prefetch: _prefetch,
    memory.claim: _claim,
    memory.malloc: lambda c, b, s, a: call_c(b, "malloc", *a),
    memory.free: lambda c, b, s, a: call_c(b, "free", *a),
}


class Context(CPUContext):  # type: ignore[misc]
    """Lowers what this module defines, and leaves the rest to Numba."""

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        signature = signature.as_function()
        key = getattr(function, "typing_key", function)
        lower, first = _OF_FUNCTIONS.get(key), next(iter(signature.args), None)
        if isinstance(first, types.List | types.ListIter):
            lower = lower or _OF_LISTS.get(key)
        if isinstance(first, Object | types.List):
            lower = lower or _OF_OBJECTS.get(key)
        if lower is None:
            return super().get_function(function, signature, _firstcall)
        return lambda builder, arguments, loc=None: lower(self, builder, signature, arguments)

    def build_list(self, builder: Any, kind: Any, items: Any) -> Any:
        made = _call(self, builder, memory.new_list, I64(len(items)))
        for position, item in enumerate(items, len(fields(memory.List))):
            builder.store(to_word(builder, item), _word_at(builder, made, position))
        return made

    def get_getattr(self, kind: Any, name: str) -> Any:
        if not isinstance(kind, Object):
            return super().get_getattr(kind, name)

        def read(context: Any, builder: Any, kind: Any, value: Any, name: str) -> Any:
            if name not in hints(kind.kind):
                return _call(self, builder, getattr(kind.kind, name).fget, value)
            word = builder.load(_word_at(builder, value, list(hints(kind.kind)).index(name)))
            return from_word(self, builder, hints(kind.kind)[name], word)

        return read

    def get_setattr(self, name: str, signature: Any) -> Any:
        position = list(hints(signature.args[0].kind)).index(name)
        return lambda b, given: b.store(to_word(b, given[1]), _word_at(b, given[0], position))

    def cast(self, builder: Any, value: Any, source: Any, wanted: Any) -> Any:
        if isinstance(wanted, Object | types.List) and source == types.none:
            return I64(0)
        if isinstance(source, Object | types.List) and wanted == types.boolean:
            return self.get_function(bool, wanted(source))(builder, [value])
        if isinstance(source, types.List) and source.dtype == getattr(wanted, "dtype", None):
            return value
        return super().cast(builder, value, source, wanted)

    def get_constant_generic(self, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, Object | types.List):
            return _constant(builder, value)
        return super().get_constant_generic(builder, kind, value)


def _template(key: Any, find: Callable[..., Any]) -> Any:
    members = {"key": key, "prefer_literal": True, "generic": lambda _, given, named: find(*given)}
    return type("Template", (templates.AbstractTemplate,), members)


class _Attributes(templates.AttributeTemplate):  # type: ignore[misc]
    key = Object

    def generic_resolve(self, owner: Object, name: str) -> Any:
        member = getattr(owner.kind, name, None)
        if isinstance(member, property):
            return signature_of(member.fget).return_type
        if inspect.isfunction(member):
            method = signature_of(member).as_method()
            return types.BoundFunction(_template(member, lambda *_: method), owner)
        return hints(owner.kind).get(name)


class _ListAttributes(templates.AttributeTemplate):  # type: ignore[misc]
    key = types.List

    def resolve_index(self, owner: Any) -> Any:
        method = templates.signature(types.int64, owner.dtype, recvr=owner)
        return types.BoundFunction(_template("list.index", lambda *_: method), owner)


def _is_address(kind: Any) -> bool:
    return isinstance(kind, Object | types.List)


def _named(kind: Any) -> Any:
    """The type that an argument such as `int`, `Ints` or a compiled class names."""
    return kind.instance_type if isinstance(kind, types.TypeRef) else type_of(kind.typing_key)


@cache
def install() -> tuple[Any, Any]:
    """Returns Numba's typing context, and a context for lowering, which know all that is marked."""
    typing_context, context = cpu_target.typing_context, cpu_target.target_context
    context.__class__ = Context
    context.refresh()
    typing_context.refresh()
    typing_context.insert_attributes(_Attributes(typing_context))
    typing_context._attributes[types.List].insert(0, _ListAttributes(typing_context))

    def declare(key: Any, find: Callable[..., Any], lower: Lowering | None = None) -> None:
        known = typing_context._lookup_global(key)
        if known:
            typing_context._remove_global(key)
        others = known.templates if known and not lower else ()
        typing_context.insert_global(key, types.Function([_template(key, find), *others]))
        if lower:
            _OF_FUNCTIONS[key] = lower

    def declared(key: Any, *_: Any) -> Any:
        return signature_of(key)

    def calls(key: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(context, builder, key, *arguments)

    def evaluates(key: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _constant(builder, key(*[each.literal_value for each in signature.args]))

    for function in marks.FUNCTIONS:
        declare(function, partial(declared, function), partial(calls, function))
    for function in (
        memory.this_thread,
        memory.random_share,
        memory.prefetch,
        memory.claim,
        memory.malloc,
        memory.free,
    ):
        declare(function, partial(declared, function))
    for function in marks.CONSTANTS:
        result = type_of(typing.get_type_hints(function)["return"])
        declare(function, result, partial(evaluates, function))
    for kind in marks.CLASSES:
        declare(kind, partial(declared, kind), _construct)
        typeof_impl.register(kind)(lambda value, _: Object(type(value)))
    declare(marks.empty, lambda kind: types.List(_named(kind))(kind))
    declare(marks.blanks, lambda kind, _: types.List(_named(kind))(kind, types.int64))
    declare(marks.cast, lambda kind, value: _named(kind)(kind, value))
    declare(marks.floats, types.List(types.float64))
    declare(marks.completes, types.boolean)
    for key in _OF_OBJECTS:
        declare(key, lambda *given: types.boolean(*given) if _is_address(given[0]) else None)
    for key, sign in ((min, "<"), (max, ">")):  # Numba's own take far longer to compile
        declare(key, _of_two_numbers, _choosing(sign))
    typeof_impl.register(type(marks.Ints))(lambda value, _: types.TypeRef(type_of(value)))
    types.List.can_convert_from = Object.can_convert_from
    types.NoneType.unify = lambda self, context, other: other if isinstance(other, Object) else None
    return typing_context, context
