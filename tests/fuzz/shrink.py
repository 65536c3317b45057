"""Makes a failing script short, by edits that its dice could not make without changing the rest."""

import ast
import re
import time

_NUMBER = re.compile(r"(?<![\w.'])\d+(?![\w.'])")
_INPUTS = re.compile(r"(?<=ms\.Workload\()\[.*?\]")


def _with(lines, n, *new):
    return (*lines[:n], *new, *lines[n + 1 :])


def _without_lines(lines):
    size = len(lines) // 4 or 1
    while size:
        for start in reversed(range(0, len(lines) - 1, size)):
            yield (*lines[:start], *lines[min(start + size, len(lines) - 1) :])
        size //= 2


def _without_unused_names(lines):
    kept = []
    for line in reversed(lines):
        name = re.match(r"([xtkur]\d+) = ", line)
        if not name or re.search(rf"\b{name[1]}\b", _INPUTS.sub("", "\n".join(kept))):
            kept.insert(0, line)
    yield tuple(kept)


def _with_stages_as_inputs(lines):
    dtypes = dict.fromkeys(re.findall(r"'(u?int\d+|float\d+)'", "".join(lines)))
    for n, line in enumerate(lines):
        if found := re.match(r"(\w+) = ms\.compute\((\(.*?\)),", line):
            name, shape = found.groups()
            for dtype in dtypes:
                yield _with(lines, n, f"{name} = ms.placeholder({shape}, {dtype!r}, {name!r})")


def _with_other_outputs(lines):
    stages = [line.split()[0] for line in lines if " = ms.compute(" in line]
    for n, line in enumerate(lines):
        if found := re.fullmatch(r"(s = .*, )\[(.*)\]\)\)", line):
            outputs = found[2].split(", ")
            for old in outputs:
                for new in ([], *[[e] for e in stages if int(e[1:]) < int(old[1:].split("[")[0])]):
                    names = [name for e in outputs for name in (new if e == old else [e])]
                    yield _with(lines, n, f"{found[1]}[{', '.join(names)}]))")


def _parts(node):
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return [node.func.value] if node.func.attr == "astype" else node.args
    return []


def _with_simpler_expressions(lines):
    for n, line in enumerate(lines):
        bodies = (e.body for e in ast.walk(ast.parse(line)) if isinstance(e, ast.Lambda))
        for node in (e for body in bodies if "ms.compute" in line for e in ast.walk(body)):
            for part in _parts(node):
                text = (
                    f"{line[: node.col_offset]}({ast.unparse(part)}){line[node.end_col_offset :]}"
                )
                yield _with(lines, n, ast.unparse(ast.parse(text)))


def _with_smaller_numbers(lines):
    """All that are equal change together, as the extents of one dimension must."""
    graph = 1 + next((n for n, line in enumerate(lines) if line.startswith("s = ")), len(lines))
    for start, stop in ((0, graph), *[(n, n + 1) for n in range(len(lines))]):
        text = "\n".join(lines[start:stop])
        for old in sorted(set(map(int, _NUMBER.findall(text))), reverse=True):
            for new in sorted({n for n in (1, 2, old // 2, old - 1) if 0 < n < old}):
                changed = re.sub(_NUMBER.pattern.replace(r"\d+", str(old)), str(new), text)
                yield (*lines[:start], *changed.splitlines(), *lines[stop:])


def _with_its_inputs(lines):
    """All placeholders but the states of scans, whose names start with `u`."""
    names = [line.split()[0] for line in lines if re.match(r"[^u]\w* = ms.placeholder", line)]
    return tuple(_INPUTS.sub(f"[{', '.join(names)}]", line) for line in lines)


EDITS = (
    _without_lines,
    _with_other_outputs,
    _with_stages_as_inputs,
    _with_simpler_expressions,
    _with_smaller_numbers,
)


def shrunk(failure, sandbox, seconds=60):
    """A failure of the same kind that no one edit makes smaller, or the best found in time."""
    deadline, tried = time.monotonic() + seconds, set()

    def improved(edit):
        for lines in map(_with_its_inputs, edit(failure.lines)):
            if lines != failure.lines and lines not in tried and time.monotonic() < deadline:
                tried.add(lines)
                found = sandbox.run(lines).failure
                if found and found.kind == failure.kind and found.lines != failure.lines:
                    return found
        return None

    before = None
    while failure != before:
        before = failure
        for edit in EDITS:
            while smaller := improved(_without_unused_names) or improved(edit):
                failure = smaller
    return failure
