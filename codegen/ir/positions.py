"""The code that checks a gather's index, for both back ends; see `language.gathers`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from metaschedule.codegen.ir.arithmetic import Arithmetic, Value, literal, suffix_of
from metaschedule.codegen.language.dtypes import INDEX
from metaschedule.codegen.language.gathers import LARGEST_REPORTED, SITE_BITS, Site


def position(
    a: Arithmetic,
    index: Value,
    site: Site,
    status: str,
    at_work: Callable[[Value], tuple[Value, Value]] = lambda test: (test, test),
) -> Value:
    """Returns `index` counted from the start, and reports a bad one at the pointer `status`.

    `at_work` maps a condition to the active lanes in which it holds, and to whether there are any.
    """

    number = partial(literal, dtype=INDEX)
    negative = a.apply("lt", index, number(0))
    found = a.apply("select", negative, a.apply("add", index, number(site.extent)), index)
    bad = a.apply("or", a.apply("lt", found, number(0)), a.apply("le", number(site.extent), found))
    lanes, any_bad = at_work(bad)

    def report() -> None:
        kept = a.apply("max", index, number(-LARGEST_REPORTED))
        kept = a.apply("min", kept, number(LARGEST_REPORTED))
        code = a.apply("or", a.apply("shl", kept, number(SITE_BITS)), number(site.number))
        code = a.apply("select", lanes, code, number(0))
        text = code.text
        if code.lanes > 1:
            name = f"llvm.vector.reduce.umax.{suffix_of(INDEX, code.lanes)}"
            text = a.f.call("i64", name, code.typed)
        a.f.line(f"store atomic i64 {text}, {status} monotonic, align 8")

    if a.f.is_new(f"{any_bad} {site}"):
        a.f.rarely(any_bad.text, report)
    return found
