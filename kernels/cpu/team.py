"""Runs a compiled loop on several threads, when the call is too short to wake a sleeping one.

After a call, the pool's threads watch a board for the next one, for a millisecond or two and
without the GIL. The caller never waits for a helper that has not begun, so the loop must share out
its work by a counter.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import lanewise as lw
from lanewise.kernels.cpu.native import compiled_module

_ARGUMENTS = 10
_IDLE_YIELDS = 4000

_PARAMETERS = ", ".join(f"i64 %a{i}" for i in range(_ARGUMENTS))
# Owned: a caller has the board. Open: helpers may begin, and the number says which call it is.
_BOARD = "\n".join(
    f"%{name} = getelementptr i64, ptr %board, i64 {place}"
    for place, name in enumerate(
        ["owned", "calls", "open", "busy", "function", *(f"slot{i}" for i in range(_ARGUMENTS))]
    )
)
_POST = "\n".join(f"store i64 %a{i}, ptr %slot{i}" for i in range(_ARGUMENTS))
_READ = "\n".join(f"%a{i} = load i64, ptr %slot{i}" for i in range(_ARGUMENTS))
# numba's functions first take the places of a result and of an exception.
_CALL = f"call i32 %loop(ptr %unused, ptr %unused, {_PARAMETERS})"

_MODULE = f"""
declare i32 @sched_yield()

define void @lead(ptr %board, ptr %loop, {_PARAMETERS}) {{
  %unused = alloca ptr
  {_BOARD}
  %was_owned = atomicrmw xchg ptr %owned, i64 1 acquire
  %is_free = icmp eq i64 %was_owned, 0
  br i1 %is_free, label %post, label %alone
alone:
  {_CALL}
  ret void
post:
  store ptr %loop, ptr %function
  {_POST}
  %earlier = atomicrmw add ptr %calls, i64 1 monotonic
  %number = add i64 %earlier, 1
  store atomic i64 %number, ptr %open seq_cst, align 8
  {_CALL}
  store atomic i64 0, ptr %open seq_cst, align 8
  br label %check
wait:
  call i32 @sched_yield()
  br label %check
check:
  %helpers = load atomic i64, ptr %busy seq_cst, align 8
  %is_done = icmp eq i64 %helpers, 0
  br i1 %is_done, label %done, label %wait
done:
  store atomic i64 0, ptr %owned release, align 8
  ret void
}}

define void @serve(ptr %board) {{
start:
  %unused = alloca ptr
  {_BOARD}
  br label %look
look:
  %idle = phi i64 [0, %start], [%longer, %rest], [0, %leave]
  %served = phi i64 [0, %start], [%served, %rest], [%number, %leave]
  %number = load atomic i64, ptr %open acquire, align 8
  %is_new = icmp sgt i64 %number, %served
  br i1 %is_new, label %enter, label %rest
rest:
  call i32 @sched_yield()
  %longer = add i64 %idle, 1
  %is_patient = icmp slt i64 %longer, {_IDLE_YIELDS}
  br i1 %is_patient, label %look, label %done
enter:
  atomicrmw add ptr %busy, i64 1 seq_cst
  %still = load atomic i64, ptr %open seq_cst, align 8
  %is_open = icmp eq i64 %still, %number
  br i1 %is_open, label %work, label %leave
work:
  %loop = load ptr, ptr %function
  {_READ}
  {_CALL}
  br label %leave
leave:
  atomicrmw sub ptr %busy, i64 1 seq_cst
  br label %look
done:
  ret void
}}
"""


class _Team:
    def __init__(self) -> None:
        self.board = (ctypes.c_int64 * (5 + _ARGUMENTS))()
        pointer, integers = ctypes.c_void_p, [ctypes.c_int64] * _ARGUMENTS
        self.lead = compiled_module(_MODULE, "lead", [pointer, pointer, *integers])
        self.is_wanted = threading.Event()
        if lw.thread_count() > 1:
            serve = compiled_module(_MODULE, "serve", [pointer])
            threading.Thread(
                target=self._muster, args=(serve,), name="lanewise-team", daemon=True
            ).start()

    def _muster(self, serve: Callable[..., None]) -> None:
        while self.is_wanted.wait():
            lw.parallel_for(lambda _: serve(self.board), lw.thread_count() - 1)
            self.is_wanted.clear()


_team = functools.cache(_Team)
os.register_at_fork(after_in_child=_team.cache_clear)


def run_together(loop: Callable[..., None], *arguments: int) -> None:
    """Call a `compiled_loop` here and on each helper that is ready, and wait for those."""
    team = _team()
    if not team.is_wanted.is_set():
        team.is_wanted.set()
    unused = (0,) * (_ARGUMENTS - len(arguments))
    team.lead(team.board, loop.func, *arguments, *unused)  # type: ignore[attr-defined]
