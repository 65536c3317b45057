; Runs the kernels of a whole model in order, for `Network` and for an exported model alike.
;
; %table is what `model/plan.py` writes. After the number of steps and the most operands of any, it
; has for each step: the position of its code in %entries, the offset of its scratch in the arena,
; the number of its operands, and a place for each. A place is the position of one of %arguments,
; or -1 for the arena, and an offset from there.
;
; It stops at the first step whose gathers fail, and returns their status. %reached is then that
; step's number. Unless %clocks is null, it gets the time at which each step starts, and the end.

%row = type { i64, i64, i64, [0 x { i64, i64 }] }

define i64 @run_steps(ptr %arguments, ptr %arena, ptr %launch, ptr %table, ptr %entries,
                      ptr %reached, ptr %clocks) {
entry:
  %steps = load i64, ptr %table
  %most.at = getelementptr i64, ptr %table, i64 1
  %most = load i64, ptr %most.at
  %operands = alloca ptr, i64 %most
  %first = getelementptr i64, ptr %table, i64 2
  %is_timed = icmp ne ptr %clocks, null
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %run]
  %step = phi ptr [%first, %entry], [%following, %run]
  br i1 %is_timed, label %clock, label %test
clock:
  %now = call i64 @nanoseconds()
  %clock.at = getelementptr i64, ptr %clocks, i64 %n
  store i64 %now, ptr %clock.at
  br label %test
test:
  %more = icmp slt i64 %n, %steps
  br i1 %more, label %read, label %done
read:
  %count.at = getelementptr %row, ptr %step, i64 0, i32 2
  %count = load i64, ptr %count.at
  br label %operand
operand:
  %k = phi i64 [0, %read], [%k.next, %place]
  %argument.at = getelementptr %row, ptr %step, i64 0, i32 3, i64 %k, i32 0
  %argument = load i64, ptr %argument.at
  %in_arena = icmp slt i64 %argument, 0
  br i1 %in_arena, label %place, label %given
given:
  %start.at = getelementptr ptr, ptr %arguments, i64 %argument
  %start = load ptr, ptr %start.at
  br label %place
place:
  %base = phi ptr [%arena, %operand], [%start, %given]
  %offset.at = getelementptr %row, ptr %step, i64 0, i32 3, i64 %k, i32 1
  %offset = load i64, ptr %offset.at
  %address = getelementptr i8, ptr %base, i64 %offset
  %slot = getelementptr ptr, ptr %operands, i64 %k
  store ptr %address, ptr %slot
  %k.next = add i64 %k, 1
  %remain = icmp slt i64 %k.next, %count
  br i1 %remain, label %operand, label %run
run:
  %position = load i64, ptr %step
  %code.at = getelementptr ptr, ptr %entries, i64 %position
  %code = load ptr, ptr %code.at
  %scratch.offset.at = getelementptr %row, ptr %step, i64 0, i32 1
  %scratch.offset = load i64, ptr %scratch.offset.at
  %scratch = getelementptr i8, ptr %arena, i64 %scratch.offset
  %status = call i64 %code(ptr %operands, ptr %scratch, ptr %launch)
  %n.next = add i64 %n, 1
  %following = getelementptr %row, ptr %step, i64 0, i32 3, i64 %count
  %in_range = icmp eq i64 %status, 0
  br i1 %in_range, label %next, label %failed
failed:
  store i64 %n, ptr %reached
  ret i64 %status
done:
  ret i64 0
}
