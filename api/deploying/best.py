"""`best_kernel`: what an earlier search found, from its database."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import FROZEN, Target
from metaschedule.common.documents import word
from metaschedule.common.errors import Error, InputError, true_or_false
from metaschedule.common.files import PathLike
from metaschedule.common.formatting import counted, listed, visible
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.history import History, surest_seconds, worth_retiming
from metaschedule.workloads.compiling import build
from metaschedule.workloads.names import as_workload

_THIS_MACHINE = ("cpu", "cpu-256", "cpu-128", "cuda")
_ALLOW_RELAXED = "to allow that, give relaxed=True, or --relaxed on the command line"


def lacking(store: Database, what: str) -> InputError:
    """Returns an error that says what the database lacks, and lists what it holds."""
    held: dict[str, list[Workload]] = {}
    for history in store.histories():
        held.setdefault(history.key, []).append(history.workload)
    lines = [
        f'\n  "{visible(key)}", with {counted(len(workloads), "workload")}: {listed(workloads)}'
        for key, workloads in held.items()
    ]
    rest = "It has these targets; a part of a key names one:" if held else "It is empty."
    return InputError(f"{store.path} has {what}. {rest}{''.join(lines)}")


def stored_target(store: Database, given: Target | str) -> tuple[Target, str]:
    """Returns the target to build for, and the key under which its records are stored."""
    stored, name = store.targets(), word(given)
    if not isinstance(name, Target | str) or not name:
        raise InputError(f"target must be a name, a stored target's key or a Target: {given!r}")
    if isinstance(name, str) and name not in (*_THIS_MACHINE, *FROZEN):
        exact = [key for key in stored if word(key) == name]
        keys = exact or [key for key in stored if name in word(key)]
        what = f"target {given!r}"
    else:
        try:
            target = as_target(given)
        except Error as error:
            raise lacking(store, f"no records of this machine's {name} ({error})") from None
        with suppress(Error):  # a frozen GPU, where there is no real one
            if (key := store.key(target)) in stored:
                return target, key
        if name in _THIS_MACHINE:
            raise lacking(store, f'no records that this kind of machine timed for "{target.key}"')
        keys = [key for key, each in stored.items() if each.key == target.key]
        what = f"target {target}"
    if len(keys) != 1:
        raise lacking(store, f"more than one {what}" if keys else f"no {what}")
    return stored[keys[0]], keys[0]


def kernel_of(history: History) -> Kernel:
    """Builds a workload's best record. An error's message is worded to follow its name."""
    best, fastest = history.best, replace(history, relaxed=True).best
    if not best and fastest:
        raise InputError(f"has only relaxed kernels, which round differently; {_ALLOW_RELAXED}")
    if not best:
        causes = Counter(r.status if not r.ok else "failed later" for r in history.records)
        why = ", ".join(f"{count:,} {visible(cause)}" for cause, count in causes.most_common())
        raise InputError(f"has no working kernel: {why or 'it has had no trial'}")
    if history.relaxed is None and fastest and fastest.is_relaxed and not best.is_relaxed:
        logging.getLogger("metaschedule").warning(
            "%s has a relaxed kernel that is %.2f times as fast, but rounds differently; %s.",
            visible(history.workload, 200), surest_seconds(best) / surest_seconds(fastest),
            _ALLOW_RELAXED,
        )  # fmt: skip
    if marked := worth_retiming(history.usable):
        logging.getLogger("metaschedule").warning(
            "%s has %s whose times other work disturbed, so a faster kernel may be among them. "
            "Run tune with this database on a calm machine to take them again.",
            visible(history.workload, 200), counted(len(marked), "trial"),
        )  # fmt: skip
    try:
        return build(best.schedule, history.target)
    except Error as error:
        cause = visible(str(error).partition("\n")[0])
        raise InputError(f"has a best record, {best.id}, that does not build: {cause}") from None


def best_kernel(
    workload: Workload | str,
    database: PathLike = "tuning.db",
    target: Target | str = "cpu",
    relaxed: bool | None = None,
) -> Kernel:
    """Builds the kernel that an earlier `tune` chose, with no search and no timing.

    Args:
        workload: A `Workload`, or its string. If a task of a large model has no trials, those of
            the same computation outside a model will do.
        database: The file that the search wrote. It is only read.
        target: `"cpu"` or `"cuda"` for what this kind of machine timed, or a frozen target. To
            build for another machine, give its key in the database, or a part that only it has.
        relaxed: Whether the kernel may use an algorithm that rounds differently, as Winograd's
            does. By default it may only if every search of the workload had `rules="relaxed"`.

    Returns:
        The compiled kernel.

    Raises:
        InputError: The database has no working kernel of this workload for this target. The
            message lists what it does have.
    """
    workload, store = as_workload(workload), Database(database, create=False)
    history = store.history(workload, *stored_target(store, target))
    if not history.records and (alone := workload.in_model()) != workload:
        earlier = store.history(alone, history.target, history.key)  # timed with warm weights
        history = earlier if earlier.records else history
    if relaxed is not None:
        history = replace(history, relaxed=true_or_false("relaxed", relaxed))
    if not history.records:
        what = f'no records of {visible(workload)} for "{visible(history.key)}"'
        if workload.name in (e.workload.name for e in store.histories() if e.key == history.key):
            what += ", only of another definition with that name, perhaps an earlier release's"
        raise lacking(store, what)
    try:
        return kernel_of(history)
    except InputError as error:
        raise InputError(f"in {store.path}, {visible(workload)} {error}") from None
