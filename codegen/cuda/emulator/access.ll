; Checks each access of emulated PTX, and runs threads. `memory.py` describes the tables.
;
; A fault is noted in the context, and the access goes to a dummy. The thread runs on, so translated
; code needs no branch for faults. A race replaces a read of unwritten memory, which it may explain.

%Thread = type { i64, i64, i64, i64, i64, i64, i64, i64, i64, i64 }
%Buffer = type { i64, i64, ptr, ptr, i64, i64, i64, i64 }
%Context = type { i64, i64, i64, i64, i64, i64, i64, i64, [2 x i64], [0 x %Buffer] }
%Cell = type { i32, i32, i32, i32, i32 }

; mode: 0 reads, 1 writes, 2 starts a copy that writes, 3 does nothing, and 4 writes atomically.
define ptr @access(ptr %thread, ptr %context, i64 %address, i64 %nbytes, i64 %space, i64 %mode, i64 %line) {
entry:
  %dummy = getelementptr %Context, ptr %context, i64 0, i32 8
  %which = lshr i64 %address, 44
  %skips = icmp eq i64 %mode, 3
  br i1 %skips, label %nowhere, label %find
find:
  %buffers.at = getelementptr %Context, ptr %context, i64 0, i32 5
  %buffers = load i64, ptr %buffers.at
  %known = icmp ult i64 %which, %buffers
  br i1 %known, label %found, label %fault
found:
  %buffer.at = getelementptr %Context, ptr %context, i64 0, i32 9, i64 %which
  %buffer = load %Buffer, ptr %buffer.at
  %me = load %Thread, ptr %thread
  %start = extractvalue %Buffer %buffer, 0
  %size = extractvalue %Buffer %buffer, 1
  %own.space = extractvalue %Buffer %buffer, 7
  %offset = sub i64 %address, %start
  %spaces = and i64 %space, %own.space
  %in.space = icmp ne i64 %spaces, 0
  br i1 %in.space, label %bounds, label %fault
bounds:
  %end = add i64 %offset, %nbytes
  %after.start = icmp sge i64 %offset, 0
  %before.end = icmp sle i64 %end, %size
  %inside = and i1 %after.start, %before.end
  br i1 %inside, label %alignment, label %fault
alignment:
  %low = sub i64 %nbytes, 1
  %rest = and i64 %address, %low
  %aligned = icmp eq i64 %rest, 0
  br i1 %aligned, label %locate, label %fault
locate:
  %number = extractvalue %Thread %me, 3
  %block = extractvalue %Thread %me, 4
  %block.pitch = extractvalue %Buffer %buffer, 5
  %thread.pitch = extractvalue %Buffer %buffer, 6
  %of.block = mul i64 %block, %block.pitch
  %of.thread = mul i64 %number, %thread.pitch
  %copy = add i64 %of.block, %of.thread
  %byte = add i64 %copy, %offset
  %data = extractvalue %Buffer %buffer, 2
  %result = getelementptr i8, ptr %data, i64 %byte
  %is.atomic = icmp eq i64 %mode, 4
  br i1 %is.atomic, label %done, label %plain
plain:
  %cells = extractvalue %Buffer %buffer, 3
  %reads = icmp eq i64 %mode, 0
  %is.input = icmp eq ptr %cells, null
  br i1 %is.input, label %input, label %prepare
input:
  br i1 %reads, label %done, label %fault
prepare:
  %shift = extractvalue %Buffer %buffer, 4
  %last.byte = add i64 %byte, %low
  %first = lshr i64 %byte, %shift
  %last = lshr i64 %last.byte, %shift
  %id.wide = extractvalue %Thread %me, 2
  %id = trunc i64 %id.wide to i32
  %epoch.wide = extractvalue %Thread %me, 6
  %epoch = trunc i64 %epoch.wide to i32
  br label %each
each:
  %n = phi i64 [%first, %prepare], [%following, %next]
  %cell.at = getelementptr %Cell, ptr %cells, i64 %n
  %cell = load %Cell, ptr %cell.at
  %written = extractvalue %Cell %cell, 0
  %writer = extractvalue %Cell %cell, 1
  %group = extractvalue %Cell %cell, 2
  %read = extractvalue %Cell %cell, 3
  %reader = extractvalue %Cell %cell, 4
  %is.fresh = icmp eq i32 %written, 0
  br i1 %is.fresh, label %use, label %copies
copies:
  %mine = icmp eq i32 %writer, %id
  %writer.wide = sext i32 %writer to i64
  %was.copied = icmp ne i32 %group, 0
  br i1 %was.copied, label %landing, label %visible
landing: ; its writer must have waited for the copy: before the last barrier, if it is another
  %apart = sub i64 %writer.wide, %id.wide
  %pitch.at = getelementptr %Context, ptr %context, i64 0, i32 7
  %pitch = load i64, ptr %pitch.at
  %words = mul i64 %apart, %pitch
  %column = select i1 %mine, i64 8, i64 9
  %word = add i64 %words, %column
  %landed.at = getelementptr i64, ptr %thread, i64 %word
  %landed = load i64, ptr %landed.at
  %group.wide = zext i32 %group to i64
  %has.landed = icmp sle i64 %group.wide, %landed
  br i1 %has.landed, label %visible, label %fault
visible:
  %leader = extractvalue %Thread %me, 5
  %threads.at = getelementptr %Context, ptr %context, i64 0, i32 6
  %threads = load i64, ptr %threads.at
  %rank = sub i64 %writer.wide, %leader
  %same.block = icmp ult i64 %rank, %threads
  %earlier = icmp slt i32 %written, %epoch
  %synced = and i1 %same.block, %earlier
  %old = icmp slt i32 %writer, 0
  %settled = or i1 %synced, %old
  %seen = or i1 %settled, %mine
  br i1 %seen, label %use, label %fault
use:
  %read.now = icmp eq i32 %read, %epoch
  %another = icmp ne i32 %reader, %id
  %contested = and i1 %read.now, %another
  br i1 %reads, label %note, label %overwrite
note:
  %readers = select i1 %contested, i32 -1, i32 %id
  %read.at = getelementptr %Cell, ptr %cell.at, i64 0, i32 3
  store i32 %epoch, ptr %read.at
  %reader.at = getelementptr %Cell, ptr %cell.at, i64 0, i32 4
  store i32 %readers, ptr %reader.at
  br i1 %is.fresh, label %fault, label %next
overwrite:
  br i1 %contested, label %fault, label %write
write:
  %committed = extractvalue %Thread %me, 7
  %open.wide = add i64 %committed, 1
  %open = trunc i64 %open.wide to i32
  %is.copy = icmp eq i64 %mode, 2
  %new.group = select i1 %is.copy, i32 %open, i32 0
  %with.epoch = insertvalue %Cell %cell, i32 %epoch, 0
  %with.writer = insertvalue %Cell %with.epoch, i32 %id, 1
  %new = insertvalue %Cell %with.writer, i32 %new.group, 2
  store %Cell %new, ptr %cell.at
  br label %next
next:
  %following = add i64 %n, 1
  %more = icmp ult i64 %n, %last
  br i1 %more, label %each, label %done
done:
  ret ptr %result
fault:
  %kind = phi i64 [1, %find], [1, %found], [2, %bounds], [3, %alignment], [4, %input], [5, %note], [6, %landing], [7, %visible], [8, %overwrite]
  %before = load i64, ptr %context
  %is.first = icmp eq i64 %before, 0
  %was.unwritten = icmp eq i64 %before, 5
  %is.race = icmp ugt i64 %kind, 5
  %explains = and i1 %was.unwritten, %is.race
  %reports = or i1 %is.first, %explains
  br i1 %reports, label %report, label %nowhere
report:
  %number.at = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %culprit = load i64, ptr %number.at
  %a = insertvalue [5 x i64] poison, i64 %kind, 0
  %b = insertvalue [5 x i64] %a, i64 %line, 1
  %c = insertvalue [5 x i64] %b, i64 %culprit, 2
  %d = insertvalue [5 x i64] %c, i64 %which, 3
  %e = insertvalue [5 x i64] %d, i64 %address, 4
  store [5 x i64] %e, ptr %context
  br label %nowhere
nowhere:
  store [2 x i64] zeroinitializer, ptr %dummy
  ret ptr %dummy
}

; Runs each thread that is ready as far as it can go alone.
define void @run(ptr %code, ptr %threads, i64 %count, ptr %context) {
entry:
  %pitch.at = getelementptr %Context, ptr %context, i64 0, i32 7
  %pitch = load i64, ptr %pitch.at
  br label %each
each:
  %n = phi i64 [0, %entry], [%following, %next]
  %word = mul i64 %n, %pitch
  %thread = getelementptr i64, ptr %threads, i64 %word
  %ready.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %ready = load i64, ptr %ready.at
  %is.ready = icmp ne i64 %ready, 0
  br i1 %is.ready, label %resume, label %next
resume:
  store i64 0, ptr %ready.at
  %stop = call i64 %code(ptr %thread, ptr %context, ptr @access)
  store i64 %stop, ptr %thread
  br label %next
next:
  %following = add i64 %n, 1
  %more = icmp ult i64 %following, %count
  br i1 %more, label %each, label %done
done:
  ret void
}
