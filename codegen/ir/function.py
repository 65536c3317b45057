"""Writes one LLVM function as text.

No optimisation pass runs on the result, so this class does the work of two. `value` eliminates
common subexpressions: it reuses an equal instruction that dominates the current block. `hoist` and
`index` move index arithmetic to the top of the outermost loop in which it is invariant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from metaschedule.codegen.affine import Affine, Atom, Part, Var
from metaschedule.codegen.ir.module import UNROLL_HINT

T = TypeVar("T")


class Hoisted(NamedTuple):
    """A value, and the depth of the loop at whose top it is defined."""

    text: str
    depth: int


def phi(name: str, kind: str, *sources: tuple[str, str]) -> str:
    """Returns the line that defines `name` from pairs of a value and the block it comes from."""
    return f"{name} = phi {kind} {', '.join(f'[{text}, %{block}]' for text, block in sources)}"


class Function:
    def __init__(self, declarations: dict[str, None], integer: str = "i64") -> None:
        self.integer = integer  # the type of an index
        self.declarations = declarations
        self.block = "entry"
        self.stretch = "entry"  # as `block`, but `rarely` keeps it, so loads are still reused
        self._count = 0
        self._chunks: list[list[str]] = [["entry:"], []]
        self._heads: list[tuple[list[str], dict[str, str]]] = [(self._chunks[0], {})]
        self._known: list[dict[str, str]] = [{}]
        self._vars: dict[Var, Hoisted] = {}

    def text(self, signature: str, result: str = "void") -> str:
        body = "\n".join(line for chunk in self._chunks for line in chunk)
        return f"define {signature} #0 {{\n{body}\nret {result}\n}}"

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self._chunks[-1].append(text)

    def value(self, instruction: str, version: str = "") -> str:
        """Emits or reuses `instruction`. A load's `version` prevents its reuse after a store."""
        key = instruction + version
        for known in self._known:
            if key in known:
                return known[key]
        name = self._known[-1][key] = self.fresh()
        self._chunks[-1].append(f"{name} = {instruction}")
        return name

    def call(self, result: str, name: str, *args: tuple[str, str], version: str = "") -> str:
        """Declares and calls a function; each argument is its type and the rest of its text."""
        self.declarations[f"declare {result} @{name}({', '.join(t for t, _ in args)})"] = None
        instruction = f"call {result} @{name}({', '.join(' '.join(arg) for arg in args)})"
        if result == "void":
            self.line(instruction)
            return ""
        return self.value(instruction, version)

    def label(self, name: str) -> list[str]:
        """Starts a block. Returns its first lines, to which phis may be added later."""
        self.block = self.stretch = name
        self._chunks += [[f"{name}:"], []]
        return self._chunks[-2]

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Encloses code that does not dominate what follows, so its values are not reused later."""
        self._known.append({})
        yield
        self._known.pop()

    def is_new(self, action: str) -> bool:
        """Whether no earlier call with the same `action` dominates this place."""
        new = not any(action in known for known in self._known)
        self._known[-1][action] = ""
        return new

    def branches(
        self, condition: str, arms: Mapping[str, Callable[[], T]], end: str, note: str = ""
    ) -> list[tuple[T, str]]:
        """Emits an `if` with one or two arms, each given by its label and a function to write it.

        Returns each function's result, with the block from which that arm reaches `end`.
        """
        labels, results = [self.fresh(name) for name in (*arms, end)], []
        self.line(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}{note}")
        for label, write in zip(labels, arms.values(), strict=False):
            self.label(label)
            with self.branch():
                results.append((write(), self.block))
            self.line(f"br label %{labels[-1]}")
        self.label(labels[-1])
        return results

    def rarely(self, condition: str, write: Callable[[], None]) -> None:
        """Emits code that runs only if the unlikely `condition` holds, and writes no tensor."""
        stretch, weights = self.stretch, ', !prof !{!"branch_weights", i32 1, i32 1000000}'
        self.branches(condition, {"rare": write}, "usual", weights)
        self.stretch = stretch

    @contextmanager
    def loop(
        self, var: Var, first: str, stop: str, copies: int | None, may_be_empty: bool = False
    ) -> Iterator[list[str]]:
        """Encloses a loop's body, and yields the lines to which its phis may be added.

        LLVM is asked to unroll it to `copies`, if that is given. Index arithmetic that depends on
        `var` goes to the top of the body.
        """
        entry, head, done = self.block, self.fresh("loop"), self.fresh("done")
        runs = may_be_empty and self.value(f"icmp slt {self.integer} {first}, {stop}")
        self.line(f"br i1 {runs}, label %{head}, label %{done}" if runs else f"br label %{head}")
        phis, counter = self.label(head), self.fresh("%i")
        following, again = self.fresh(), self.fresh()
        self._chunks += [[], []]
        self._heads.append((self._chunks[-2], {}))
        self._vars[var] = Hoisted(counter, len(self._heads) - 1)
        with self.branch():
            yield phis
        del self._vars[var]
        self._heads.pop()
        self.line(f"{following} = add nuw nsw {self.integer} {counter}, 1")
        self.line(f"{again} = icmp ne {self.integer} {following}, {stop}")
        note = self._unrolling(copies) if copies else ""
        self.line(f"br i1 {again}, label %{head}, label %{done}{note}")
        phis.append(phi(counter, self.integer, (first, entry), (following, self.block)))
        self.label(done)

    def _unrolling(self, count: int) -> str:
        """Returns the metadata for a loop's back edge that asks LLVM to unroll `count` times."""
        hint = f'!"{UNROLL_HINT}", i32 {count}' if count > 1 else '!"llvm.loop.unroll.disable"'
        self.declarations[f"!{count} = distinct !{{!{count}, !{{{hint}}}}}"] = None
        return f", !llvm.loop !{count}"

    def define(self, var: Var, text: str) -> None:
        self._vars[var] = Hoisted(text, 0)

    def variables(self) -> dict[Var, str]:
        return {var: value.text for var, value in self._vars.items()}

    def top(self, instruction: str) -> str:
        """Emits `instruction` at the start of the function, and never reuses an earlier copy."""
        self._heads[0][1].pop(instruction, None)
        return self.hoist(instruction, 0).text

    def hoist(self, instruction: str, depth: int) -> Hoisted:
        lines, known = self._heads[depth]
        if instruction not in known:
            known[instruction] = self.fresh()
            lines.append(f"{known[instruction]} = {instruction}")
        return Hoisted(known[instruction], depth)

    def _atom(self, atom: Atom) -> Hoisted:
        if not isinstance(atom, Part):
            return self._vars[atom.vars[0]]
        arg, depth = self.index(atom.arg)
        operation = "udiv" if atom.is_quotient else "urem"
        return self.hoist(f"{operation} {self.integer} {arg}, {atom.by}", depth)

    def _terms(self, form: Affine) -> list[Hoisted]:
        terms = []
        for atom, k in form.terms.items():
            value = self._atom(atom)
            if k != 1:
                value = self.hoist(f"mul nsw {self.integer} {value.text}, {k}", value.depth)
            terms.append(value)
        return sorted(terms, key=lambda term: term.depth)

    def index(self, form: Affine) -> Hoisted:
        """Emits the value of an affine form."""
        if not form.terms:
            return Hoisted(str(form.const), 0)
        total, *rest = self._terms(form)
        for text, depth in rest:
            total = self.hoist(f"add nsw {self.integer} {total.text}, {text}", depth)
        if form.const:
            total = self.hoist(f"add nsw {self.integer} {total.text}, {form.const}", total.depth)
        return total

    def holds(self, test: Affine) -> str:
        text = self.index(Affine(test.terms)).text
        return self.value(f"icmp sge {self.integer} {text}, {-test.const}")

    def address(self, element: str, base: str, form: Affine) -> str:
        """Emits a pointer to `base[form]`. Each loop adds its term, and the constant comes last."""
        for text, depth in self._terms(form):
            base = self.hoist(f"getelementptr {element}, ptr {base}, i64 {text}", depth).text
        if form.const:
            return self.value(f"getelementptr {element}, ptr {base}, i64 {form.const}")
        return base
