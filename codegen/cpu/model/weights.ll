; Loads an exported model's weights. export.py fills in the values that start with a dollar.
;
; The file is @header, which names the weights by their digest, and then the constants as the model
; has them. They are read whole, checked, and packed by @c.pack into memory of their own.

@header = private constant [$HEADER_BYTES x i8] [$HEADER]
@mode = private constant [4 x i8] c"rbe\00" ; e: closed if another thread starts a program

declare ptr @fopen(ptr, ptr)
declare i64 @fread(ptr, i64, i64, ptr)
declare i32 @ferror(ptr)
declare i32 @fclose(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @posix_memalign(ptr, i64, i64)

; Whether the file's 64-bit words have the sum, and the sum of running sums, that they were given.
define internal i1 @is_intact(ptr %bytes) {
entry:
  br label %word
word:
  %offset = phi i64 [0, %entry], [%offset.next, %word]
  %sum = phi i64 [0, %entry], [%sum.next, %word]
  %sums = phi i64 [0, %entry], [%sums.next, %word]
  %value.at = getelementptr i8, ptr %bytes, i64 %offset
  %value = load i64, ptr %value.at
  %sum.next = add i64 %sum, %value
  %sums.next = add i64 %sums, %sum.next
  %offset.next = add i64 %offset, 8
  %more = icmp slt i64 %offset.next, $FILE_BYTES
  br i1 %more, label %word, label %compare
compare:
  %same.sum = icmp eq i64 %sum.next, $SUM
  %same.sums = icmp eq i64 %sums.next, $SUM_OF_SUMS
  %intact = and i1 %same.sum, %same.sums
  ret i1 %intact
}

; The status of a file of which %count bytes could be read.
define internal i32 @examine(ptr %bytes, i64 %count) {
entry:
  %start = call i64 @llvm.smin.i64(i64 %count, i64 $HEADER_BYTES)
  %difference = call i32 @memcmp(ptr %bytes, ptr @header, i64 %start)
  %is_ours = icmp eq i32 %difference, 0
  br i1 %is_ours, label %length, label %wrong
length:
  %is_short = icmp slt i64 %count, $FILE_BYTES
  br i1 %is_short, label %truncated, label %contents
contents:
  %is_whole = icmp eq i64 %count, $FILE_BYTES
  %intact = call i1 @is_intact(ptr %bytes)
  %fine = and i1 %is_whole, %intact
  br i1 %fine, label %ok, label %wrong
ok:
  ret i32 $OK
truncated:
  ret i32 $TRUNCATED_WEIGHTS
wrong:
  ret i32 $WRONG_WEIGHTS
}

; It asks for more than the file should hold, to notice one that is too long.
define internal i32 @read_weights(ptr %path, ptr %bytes, i64 %room) {
entry:
  %file = call ptr @fopen(ptr %path, ptr @mode)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %unreadable, label %read
read:
  %count = call i64 @fread(ptr %bytes, i64 1, i64 %room, ptr %file)
  %error = call i32 @ferror(ptr %file)
  call i32 @fclose(ptr %file)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %unreadable, label %examine
examine:
  %status = call i32 @examine(ptr %bytes, i64 %count)
  ret i32 %status
unreadable:
  ret i32 $UNREADABLE_WEIGHTS
}

define internal i32 @pack_weights(ptr %bytes, ptr %result) {
entry:
  %packed.at = alloca ptr
  %error = call i32 @posix_memalign(ptr %packed.at, i64 $ALIGNMENT, i64 $PACKED_BYTES)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %no_memory, label %pack
pack:
  %packed = load ptr, ptr %packed.at
  call void @prefer_huge_pages(ptr %packed, i64 $PACKED_BYTES)
  %status = call i32 @c.pack(ptr %bytes, ptr %packed)
  %fine = icmp eq i32 %status, $OK
  br i1 %fine, label %keep, label %drop
keep:
  store ptr %packed, ptr %result
  ret i32 $OK
drop:
  call void @free(ptr %packed)
  ret i32 %status
no_memory:
  ret i32 $NO_MEMORY
}

define i32 @c.load(ptr %path, ptr %result) {
entry:
  %no_result = icmp eq ptr %result, null
  br i1 %no_result, label %null, label %clear
clear:
  store ptr null, ptr %result
  %no_path = icmp eq ptr %path, null
  br i1 %no_path, label %null, label %allocate
allocate:
  %room = add i64 $FILE_BYTES, 1
  %bytes = call ptr @calloc(i64 1, i64 %room)
  %failed = icmp eq ptr %bytes, null
  br i1 %failed, label %no_memory, label %read
read:
  %read.status = call i32 @read_weights(ptr %path, ptr %bytes, i64 %room)
  %fine = icmp eq i32 %read.status, $OK
  br i1 %fine, label %pack, label %done
pack:
  %pack.status = call i32 @pack_weights(ptr %bytes, ptr %result)
  br label %done
done:
  %status = phi i32 [%read.status, %read], [%pack.status, %pack]
  call void @free(ptr %bytes)
  ret i32 %status
null:
  ret i32 $NULL_POINTER
no_memory:
  ret i32 $NO_MEMORY
}

define void @c.free(ptr %weights) {
  call void @free(ptr %weights)
  ret void
}
