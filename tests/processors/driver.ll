; A program that runs kernels on request, until its standard input ends. guest.py is its client.
;
; A request is six numbers: the kernel, the arena's bytes, a fence's bytes, the number of buffers,
; the seconds allowed, and the protection of the fences. Then come where each buffer starts (the
; scratch first), where each one's fence is, and the arena. The answer is the arena, after the run.

declare ptr @fdopen(i32, ptr)
declare i64 @fread(ptr, i64, i64, ptr)
declare i64 @fwrite(ptr, i64, i64, ptr)
declare i32 @fflush(ptr)
declare ptr @valloc(i64)
declare void @free(ptr)
declare i32 @mprotect(ptr, i64, i32)
declare i32 @alarm(i32)
declare void @abort()
declare void @_exit(i32)
declare void @launch(ptr, ptr, i64, i64)

@reading = private constant [2 x i8] c"r\00"
@writing = private constant [2 x i8] c"w\00"

define internal void @receive(ptr %place, i64 %size, i64 %count, ptr %stream) {
  %got = call i64 @fread(ptr %place, i64 %size, i64 %count, ptr %stream)
  %whole = icmp eq i64 %got, %count
  br i1 %whole, label %done, label %ended
ended:
  call void @_exit(i32 0)
  unreachable
done:
  ret void
}

; Reads %count offsets, and stores them as addresses in the arena.
define internal void @receive_addresses(ptr %list, i64 %count, ptr %arena, ptr %stream) {
entry:
  call void @receive(ptr %list, i64 8, i64 %count, ptr %stream)
  br label %each
each:
  %n = phi i64 [0, %entry], [%n.next, %each]
  %slot = getelementptr i64, ptr %list, i64 %n
  %offset = load i64, ptr %slot
  %address = getelementptr i8, ptr %arena, i64 %offset
  store ptr %address, ptr %slot
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %count
  br i1 %more, label %each, label %done
done:
  ret void
}

define internal void @protect(ptr %fences, i64 %count, i64 %bytes, i32 %access) {
entry:
  br label %each
each:
  %n = phi i64 [0, %entry], [%n.next, %protected]
  %slot = getelementptr ptr, ptr %fences, i64 %n
  %fence = load ptr, ptr %slot
  %error = call i32 @mprotect(ptr %fence, i64 %bytes, i32 %access)
  %fine = icmp eq i32 %error, 0
  br i1 %fine, label %protected, label %failed
protected:
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %count
  br i1 %more, label %each, label %done
failed:
  call void @abort()
  unreachable
done:
  ret void
}

define internal void @serve(ptr %in, ptr %out) {
  %request.at = alloca [6 x i64]
  call void @receive(ptr %request.at, i64 8, i64 6, ptr %in)
  %request = load [6 x i64], ptr %request.at
  %which = extractvalue [6 x i64] %request, 0
  %bytes = extractvalue [6 x i64] %request, 1
  %fence.bytes = extractvalue [6 x i64] %request, 2
  %count = extractvalue [6 x i64] %request, 3
  %seconds = extractvalue [6 x i64] %request, 4
  %protection = extractvalue [6 x i64] %request, 5
  %arena = call ptr @valloc(i64 %bytes)
  %buffers = alloca ptr, i64 %count
  %fences = alloca ptr, i64 %count
  call void @receive_addresses(ptr %buffers, i64 %count, ptr %arena, ptr %in)
  call void @receive_addresses(ptr %fences, i64 %count, ptr %arena, ptr %in)
  call void @receive(ptr %arena, i64 %bytes, i64 1, ptr %in)

  %kernel.at = getelementptr ptr, ptr @kernels, i64 %which
  %kernel = load ptr, ptr %kernel.at
  %scratch = load ptr, ptr %buffers
  %arguments = getelementptr ptr, ptr %buffers, i64 1
  %access = trunc i64 %protection to i32
  %patience = trunc i64 %seconds to i32
  call void @protect(ptr %fences, i64 %count, i64 %fence.bytes, i32 %access)
  call i32 @alarm(i32 %patience)
  call i64 %kernel(ptr %arguments, ptr %scratch, ptr @launch)
  call i32 @alarm(i32 0)
  call void @protect(ptr %fences, i64 %count, i64 %fence.bytes, i32 3)

  call i64 @fwrite(ptr %arena, i64 %bytes, i64 1, ptr %out)
  call i32 @fflush(ptr %out)
  call void @free(ptr %arena)
  ret void
}

; The dynamic loader has readied the C library, so no start-up file is needed.
define void @_start() "stackrealign" {
entry:
  %in = call ptr @fdopen(i32 0, ptr @reading)
  %out = call ptr @fdopen(i32 1, ptr @writing)
  br label %again
again:
  call void @serve(ptr %in, ptr %out)
  br label %again
}
