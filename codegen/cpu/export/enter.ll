; The way from a C function into a kernel's entry. linking.py fills in what starts with a dollar.
;
; Each object file has its own copy of this code, and of the pool's. Their data is weak, so a
; program has one @pool, @cores and @limit. No lock is taken here, so a fork finds none held.

@cores = global i64 0, align 8 ; the pool's threads, fixed at the program's first call
@limit = global i32 0, align 4
@ready = internal global i32 0, align 4 ; whether this object has been called before
@variable = private constant [21 x i8] c"METASCHEDULE_THREADS\00"
@opener = private constant [7 x i8] c"dlopen\00" ; by name, or a static link would warn

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare ptr @getenv(ptr)
declare i64 @strtol(ptr, ptr, i32)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare extern_weak i32 @dladdr(ptr, ptr)
declare extern_weak ptr @dlsym(ptr, ptr)

define void @limit_threads(i32 %threads) {
  store atomic i32 %threads, ptr @limit monotonic, align 4
  ret void
}

; A limit that is not positive is none.
define internal i64 @at_most(i64 %count, i64 %limit) {
  %is_set = icmp sgt i64 %limit, 0
  %lower = call i64 @llvm.smin.i64(i64 %count, i64 %limit)
  %result = select i1 %is_set, i64 %lower, i64 %count
  ret i64 %result
}

define internal i64 @count_cores() {
entry:
  %mask.at = alloca i1024, align 16
  store i1024 -1, ptr %mask.at ; which stays, on a machine with more processors than that
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask.at)
  %mask = load i1024, ptr %mask.at
  %bits = call i1024 @llvm.ctpop.i1024(i1024 %mask)
  %allowed = trunc i1024 %bits to i64
  %present = call i64 @at_most(i64 $THREADS, i64 %allowed)
  %usable = call i64 @within_quotas(i64 %present)
  %text = call ptr @getenv(ptr @variable)
  %unset = icmp eq ptr %text, null
  br i1 %unset, label %all, label %fewer
fewer:
  %wanted = call i64 @strtol(ptr %text, ptr null, i32 10)
  %count = call i64 @at_most(i64 %usable, i64 %wanted)
  ret i64 %count
all:
  ret i64 %usable
}

; The pool's threads may run this object's code until the process ends, so a shared library that
; holds it must outlast `dlclose`. A program without these two functions unloads nothing.
define internal void @stay_loaded() {
entry:
  %info = alloca [4 x ptr] ; the first is the file's name
  %can_ask = icmp ne ptr @dladdr, null
  %can_look = icmp ne ptr @dlsym, null
  %can = and i1 %can_ask, %can_look
  br i1 %can, label %ask, label %done
ask:
  %count = call i32 @dladdr(ptr @variable, ptr %info)
  %found = icmp ne i32 %count, 0
  br i1 %found, label %look, label %done
look:
  %dlopen = call ptr @dlsym(ptr null, ptr @opener)
  %opens = icmp ne ptr %dlopen, null
  br i1 %opens, label %keep, label %done
keep:
  %file = load ptr, ptr %info
  call ptr %dlopen(ptr %file, i32 u0x1005) ; RTLD_NODELETE | RTLD_NOLOAD | RTLD_LAZY
  br label %done
done:
  ret void
}

; Returns whether the kernel can run here. Threads that come at once may each do all of this.
define internal i1 @prepare() {
entry:
  %ready = load atomic i32, ptr @ready acquire, align 4
  %first = icmp eq i32 %ready, 0
  br i1 %first, label %examine, label %yes
examine:
  %fits = call i1 @processor_fits()
  br i1 %fits, label %settle, label %no
settle:
  call void @stay_loaded()
  %cores = load atomic i64, ptr @cores acquire, align 8
  %unknown = icmp eq i64 %cores, 0
  br i1 %unknown, label %count, label %note
count:
  %error = call i32 @pthread_atfork(ptr null, ptr null, ptr @forget_threads)
  %safe = icmp eq i32 %error, 0
  %counted = call i64 @count_cores()
  %threads = select i1 %safe, i64 %counted, i64 1
  cmpxchg ptr @cores, i64 0, i64 %threads acq_rel acquire
  br label %note
note:
  store atomic i32 1, ptr @ready release, align 4
  br label %yes
yes:
  ret i1 true
no:
  ret i1 false
}

; With this machine's cores in place of the target's, unless the target was made to have one.
define internal void @launch_here(ptr %task, ptr %context, i64 %count, i64 %planned) {
  %cores = load atomic i64, ptr @cores monotonic, align 8
  %limit.short = load atomic i32, ptr @limit monotonic, align 4
  %limit = sext i32 %limit.short to i64
  %allowed = call i64 @at_most(i64 %cores, i64 %limit)
  %alone = icmp eq i64 %planned, 1
  %threads = select i1 %alone, i64 1, i64 %allowed
  call void @launch(ptr %task, ptr %context, i64 %count, i64 %threads)
  ret void
}

; The status of %count arguments, of which the first %read are not written.
define internal i32 @check(ptr %arguments, ptr %sizes, i64 %read, i64 %count) {
entry:
  br label %argument
argument:
  %n = phi i64 [0, %entry], [%n.next, %accepted]
  %start.at = getelementptr ptr, ptr %arguments, i64 %n
  %bytes.at = getelementptr i64, ptr %sizes, i64 %n
  %start = load ptr, ptr %start.at
  %bytes = load i64, ptr %bytes.at
  %end = getelementptr i8, ptr %start, i64 %bytes
  %is_empty = icmp eq i64 %bytes, 0 ; a model may have such a tensor, at any address
  br i1 %is_empty, label %accepted, label %address
address:
  %is_null = icmp eq ptr %start, null
  br i1 %is_null, label %null, label %earlier
earlier:
  %m = phi i64 [0, %address], [%m.next, %compare]
  %is_written = icmp sge i64 %n, %read
  %before = icmp slt i64 %m, %n
  %more = and i1 %is_written, %before
  br i1 %more, label %compare, label %accepted
compare:
  %other.start.at = getelementptr ptr, ptr %arguments, i64 %m
  %other.bytes.at = getelementptr i64, ptr %sizes, i64 %m
  %other.start = load ptr, ptr %other.start.at
  %other.bytes = load i64, ptr %other.bytes.at
  %other.end = getelementptr i8, ptr %other.start, i64 %other.bytes
  %starts_before = icmp ult ptr %start, %other.end
  %ends_after = icmp ugt ptr %end, %other.start
  %has_bytes = icmp ne i64 %other.bytes, 0
  %meets = and i1 %starts_before, %ends_after
  %overlaps = and i1 %meets, %has_bytes
  %m.next = add i64 %m, 1
  br i1 %overlaps, label %overlap, label %earlier
accepted:
  %n.next = add i64 %n, 1
  %remain = icmp slt i64 %n.next, %count
  br i1 %remain, label %argument, label %fine
fine:
  ret i32 $OK
null:
  ret i32 $NULL_POINTER
overlap:
  ret i32 $OVERLAP
}

; Asks for huge pages wherever a whole one lies in the block. The system may refuse.
define internal void @prefer_huge_pages(ptr %block, i64 %bytes) {
entry:
  %start = ptrtoint ptr %block to i64
  %end = add i64 %start, %bytes
  %before = sub i64 0, %start
  %skipped = and i64 %before, sub (i64 $HUGE_PAGE, i64 1)
  %last = and i64 %end, -$HUGE_PAGE
  %first = add i64 %start, %skipped
  %length = sub i64 %last, %first
  %any = icmp sgt i64 %length, 0
  %exists = icmp ne ptr %block, null
  %wanted = and i1 %any, %exists
  br i1 %wanted, label %advise, label %done
advise:
  %first.at = getelementptr i8, ptr %block, i64 %skipped
  call i32 @madvise(ptr %first.at, i64 %length, i32 14) ; MADV_HUGEPAGE
  br label %done
done:
  ret void
}

; Scratch that an earlier call has left in one of %slots, or else new scratch, or null.
define internal ptr @take(ptr %spares, i64 %slots, i64 %bytes) {
entry:
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %try]
  %more = icmp slt i64 %n, %slots
  br i1 %more, label %try, label %allocate
try:
  %slot = getelementptr ptr, ptr %spares, i64 %n
  %spare = atomicrmw xchg ptr %slot, ptr null acquire
  %n.next = add i64 %n, 1
  %empty = icmp eq ptr %spare, null
  br i1 %empty, label %next, label %found
found:
  ret ptr %spare
allocate:
  %fresh = call ptr @calloc(i64 1, i64 %bytes) ; idle lanes read padding, where a denormal is slow
  call void @prefer_huge_pages(ptr %fresh, i64 %bytes)
  ret ptr %fresh
}

define internal void @give_back(ptr %spares, i64 %slots, ptr %block) {
entry:
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %try]
  %more = icmp slt i64 %n, %slots
  br i1 %more, label %try, label %full
try:
  %slot = getelementptr ptr, ptr %spares, i64 %n
  %result = cmpxchg ptr %slot, ptr null, ptr %block release monotonic
  %kept = extractvalue { ptr, i1 } %result, 1
  %n.next = add i64 %n, 1
  br i1 %kept, label %done, label %next
full:
  call void @free(ptr %block)
  br label %done
done:
  ret void
}

; The scratch has room for all the pool's threads, whatever the limit: any may take up a chunk.
define internal i32 @enter(ptr %code, ptr %arguments, ptr %sizes, i64 %read, i64 %count,
                           i64 %shared, i64 %own, ptr %spares, i64 %slots) {
entry:
  %status = call i32 @check(ptr %arguments, ptr %sizes, i64 %read, i64 %count)
  %fine = icmp eq i32 %status, $OK
  br i1 %fine, label %prepare, label %refuse
prepare:
  %fits = call i1 @prepare()
  br i1 %fits, label %measure, label %wrong_processor
measure:
  %cores = load atomic i64, ptr @cores monotonic, align 8
  %private = mul i64 %cores, %own
  %bytes = add i64 %shared, %private
  %none = icmp eq i64 %bytes, 0
  br i1 %none, label %bare, label %take
bare:
  %without = call i64 %code(ptr %arguments, ptr null, ptr @launch_here)
  br label %ran
take:
  %room = add i64 %bytes, $PAGE
  %block = call ptr @take(ptr %spares, i64 %slots, i64 %room)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %no_memory, label %run
run:
  %past = getelementptr i8, ptr %block, i64 $PAGE
  %scratch = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -$PAGE)
  %with = call i64 %code(ptr %arguments, ptr %scratch, ptr @launch_here)
  call void @give_back(ptr %spares, i64 %slots, ptr %block)
  br label %ran
ran:
  %gathers = phi i64 [%without, %bare], [%with, %run]
  %in_range = icmp eq i64 %gathers, 0
  %result = select i1 %in_range, i32 $OK, i32 $BAD_INDEX
  ret i32 %result
refuse:
  ret i32 %status
wrong_processor:
  ret i32 $WRONG_PROCESSOR
no_memory:
  ret i32 $NO_MEMORY
}
