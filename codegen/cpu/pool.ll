; The thread pool. It never calls Python. runtime.py fills in the values that start with a dollar.
;
; A job's iterations are cut into chunks, and each thread owns a run of them, so that from call to
; call it meets the same data. One that runs out takes from the others, so a thread that is asleep
; or descheduled delays nobody. A thread reads the job only after it has claimed a chunk, and a job
; cannot end while a claimed chunk is unreported, so what it reads is always that chunk's job.
;
; Each part that one thread writes and others watch has 128 bytes to itself.

%pool = type {
  i64, i64, [14 x i64],              ; 0 in use, 1 helpers started
  i64, ptr, ptr, i64, i64, i64,      ; 3 jobs so far, 4 task, 5 context, 6 iterations, 7 chunks, 8 threads
  [10 x i64],
  i64, [15 x i64],                   ; 10 chunks done
  i64, i64, [14 x i64],              ; 12 sleepers, 13 the last thread number given out
  [16 x i64], [16 x i64],            ; 15 mutex, 16 condition
  [$THREADS x [16 x i64]]            ; 17 each thread's unclaimed chunks
}
@pool = global %pool zeroinitializer, align 128

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i64 @llvm.smin.i64(i64, i64)

; A child of fork has no threads, and must not think that it has.
define void @forget_threads() {
  %bytes = ptrtoint ptr getelementptr (%pool, ptr null, i64 1) to i64
  call void @llvm.memset.p0.i64(ptr @pool, i8 0, i64 %bytes, i1 false)
  ret void
}

define internal i64 @nanoseconds() {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $CLOCK, ptr %time)
  %whole = load i64, ptr %time
  %part.at = getelementptr i64, ptr %time, i64 1
  %part = load i64, ptr %part.at
  %scaled = mul i64 %whole, 1000000000
  %now = add i64 %scaled, %part
  ret i64 %now
}

; Runs chunks, its own first, until none is left. It reports before it looks at another's.
define internal void @work(i64 %me, i64 %threads) {
entry:
  br label %turn_to
turn_to:
  %turn = phi i64 [0, %entry], [%turn.next, %move_on]
  %place = add i64 %me, %turn
  %owner = urem i64 %place, %threads
  %left.at = getelementptr %pool, ptr @pool, i64 0, i32 17, i64 %owner
  %own = icmp eq i64 %turn, 0
  br i1 %own, label %claim, label %look
look:
  %seen = load atomic i64, ptr %left.at monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %claim, label %move_on
claim:
  %ran = phi i64 [0, %turn_to], [0, %look], [%ran.next, %run]
  %left = atomicrmw sub ptr %left.at, i64 1 acquire
  %won = icmp sgt i64 %left, 0
  br i1 %won, label %run, label %report
run:
  %task = load ptr, ptr getelementptr (%pool, ptr @pool, i64 0, i32 4)
  %context = load ptr, ptr getelementptr (%pool, ptr @pool, i64 0, i32 5)
  %count = load i64, ptr getelementptr (%pool, ptr @pool, i64 0, i32 6)
  %chunks = load i64, ptr getelementptr (%pool, ptr @pool, i64 0, i32 7)
  %stop.at = getelementptr i64, ptr %left.at, i64 1
  %stop = load i64, ptr %stop.at
  %chunk = sub i64 %stop, %left
  %low = mul i64 %chunk, %count
  %high = add i64 %low, %count
  %begin = udiv i64 %low, %chunks
  %end = udiv i64 %high, %chunks
  call void %task(ptr %context, i64 %begin, i64 %end, i64 %me)
  %ran.next = add i64 %ran, 1
  %last = icmp eq i64 %left, 1
  br i1 %last, label %report, label %claim
report:
  %count.ran = phi i64 [%ran, %claim], [%ran.next, %run]
  atomicrmw add ptr getelementptr (%pool, ptr @pool, i64 0, i32 10), i64 %count.ran release
  br label %move_on
move_on:
  %turn.next = add i64 %turn, 1
  %more = icmp slt i64 %turn.next, %threads
  br i1 %more, label %turn_to, label %done
done:
  ret void
}

define internal ptr @worker(ptr %unused) {
entry:
  %jobs.at = getelementptr %pool, ptr @pool, i64 0, i32 3
  %sleepers.at = getelementptr %pool, ptr @pool, i64 0, i32 12
  %mutex = getelementptr %pool, ptr @pool, i64 0, i32 15
  %condition = getelementptr %pool, ptr @pool, i64 0, i32 16
  %last = atomicrmw add ptr getelementptr (%pool, ptr @pool, i64 0, i32 13), i64 1 monotonic
  %me = add i64 %last, 1
  br label %wait
wait:
  %seen = phi i64 [0, %entry], [%jobs, %found], [%jobs, %help], [%seen, %woken]
  %since = call i64 @nanoseconds()
  br label %spin
spin:
  %spins = phi i64 [0, %wait], [%spins.next, %relax], [0, %clock]
  %jobs = load atomic i64, ptr %jobs.at acquire, align 8
  %new = icmp ne i64 %jobs, %seen
  br i1 %new, label %found, label %relax
relax:
  $RELAX
  %spins.next = add i64 %spins, 1
  %soon = icmp slt i64 %spins.next, 256
  br i1 %soon, label %spin, label %clock
clock:
  call i32 @sched_yield()
  %now = call i64 @nanoseconds()
  %idle = sub i64 %now, %since
  %patient = icmp slt i64 %idle, $SPIN_NANOSECONDS
  br i1 %patient, label %spin, label %lie_down
lie_down:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers.at, i64 1 seq_cst
  br label %doze
doze:
  %latest = load atomic i64, ptr %jobs.at seq_cst, align 8
  %quiet = icmp eq i64 %latest, %seen
  br i1 %quiet, label %sleep, label %woken
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %doze
woken:
  atomicrmw sub ptr %sleepers.at, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %wait
found:
  %threads = load atomic i64, ptr getelementptr (%pool, ptr @pool, i64 0, i32 8) monotonic, align 8
  %wanted = icmp slt i64 %me, %threads
  br i1 %wanted, label %help, label %wait
help:
  call void @work(i64 %me, i64 %threads)
  br label %wait
}

; No more are started than a job has asked for.
define internal void @start_threads(i64 %started, i64 %helpers) {
entry:
  %handle = alloca ptr
  %cold = icmp eq i64 %started, 0
  br i1 %cold, label %prepare, label %create
prepare:
  call i32 @pthread_mutex_init(ptr getelementptr (%pool, ptr @pool, i64 0, i32 15), ptr null)
  call i32 @pthread_cond_init(ptr getelementptr (%pool, ptr @pool, i64 0, i32 16), ptr null)
  br label %create
create:
  %made = phi i64 [%started, %entry], [0, %prepare], [%made.next, %create]
  call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr null)
  %made.next = add i64 %made, 1
  %more = icmp slt i64 %made.next, %helpers
  br i1 %more, label %create, label %done
done:
  store i64 %helpers, ptr getelementptr (%pool, ptr @pool, i64 0, i32 1)
  ret void
}

; Runs task over [0, count). If another caller has the pool, this one works alone.
define void @launch(ptr %task, ptr %context, i64 %count, i64 %cores) {
entry:
  %done.at = getelementptr %pool, ptr @pool, i64 0, i32 10
  %mutex = getelementptr %pool, ptr @pool, i64 0, i32 15
  %usable = call i64 @llvm.smin.i64(i64 %cores, i64 $THREADS)
  %threads = call i64 @llvm.smin.i64(i64 %usable, i64 %count)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %take, label %alone
take:
  %held = atomicrmw xchg ptr @pool, i64 1 acquire
  %free = icmp eq i64 %held, 0
  br i1 %free, label %taken, label %alone
alone:
  call void %task(ptr %context, i64 0, i64 %count, i64 0)
  ret void
taken:
  %started = load i64, ptr getelementptr (%pool, ptr @pool, i64 0, i32 1)
  %helpers = sub i64 %threads, 1
  %too_few = icmp slt i64 %started, %helpers
  br i1 %too_few, label %start, label %describe
start:
  call void @start_threads(i64 %started, i64 %helpers)
  br label %describe
describe:
  %most = mul i64 %threads, $CHUNKS_PER_THREAD
  %chunks = call i64 @llvm.smin.i64(i64 %most, i64 %count)
  store ptr %task, ptr getelementptr (%pool, ptr @pool, i64 0, i32 4)
  store ptr %context, ptr getelementptr (%pool, ptr @pool, i64 0, i32 5)
  store i64 %count, ptr getelementptr (%pool, ptr @pool, i64 0, i32 6)
  store i64 %chunks, ptr getelementptr (%pool, ptr @pool, i64 0, i32 7)
  store atomic i64 %threads, ptr getelementptr (%pool, ptr @pool, i64 0, i32 8) monotonic, align 8
  store atomic i64 0, ptr %done.at monotonic, align 8
  br label %deal
deal:
  %owner = phi i64 [0, %describe], [%owner.next, %deal]
  %first = phi i64 [0, %describe], [%stop, %deal]
  %owner.next = add i64 %owner, 1
  %share = mul i64 %owner.next, %chunks
  %stop = udiv i64 %share, %threads
  %left = sub i64 %stop, %first
  %left.at = getelementptr %pool, ptr @pool, i64 0, i32 17, i64 %owner
  %stop.at = getelementptr i64, ptr %left.at, i64 1
  store i64 %stop, ptr %stop.at
  store atomic i64 %left, ptr %left.at release, align 8
  %more = icmp slt i64 %owner.next, %threads
  br i1 %more, label %deal, label %announce
announce:
  atomicrmw add ptr getelementptr (%pool, ptr @pool, i64 0, i32 3), i64 1 seq_cst
  %sleepers = load atomic i64, ptr getelementptr (%pool, ptr @pool, i64 0, i32 12) seq_cst, align 8
  %asleep = icmp sgt i64 %sleepers, 0
  br i1 %asleep, label %wake, label %join_in
wake:
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr getelementptr (%pool, ptr @pool, i64 0, i32 16))
  br label %join_in
join_in:
  call void @work(i64 0, i64 %threads)
  br label %spin
spin:
  %spins = phi i64 [0, %join_in], [%spins.next, %relax], [0, %give_way]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %finished = icmp eq i64 %done, %chunks
  br i1 %finished, label %leave, label %relax
relax:
  $RELAX
  %spins.next = add i64 %spins, 1
  %soon = icmp slt i64 %spins.next, 1024
  br i1 %soon, label %spin, label %give_way
give_way:
  call i32 @sched_yield()
  br label %spin
leave:
  store atomic i64 0, ptr @pool release, align 8
  ret void
}
