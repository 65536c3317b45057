; The fast call of a kernel, as a built-in function of a tuple of arrays. It checks them through
; NumPy's C structure, runs the kernel with the GIL released, and returns True, or the status of a
; gather that was out of range. For unusual arguments it returns False with nothing done, and Python
; converts them or raises an error.

; entry, scratch, whether the scratch is in use, inputs, all arguments, a description of each
%kernel = type { ptr, ptr, i64, i64, i64, ptr }
; dtype, rank, shape, bytes, flags that must be set
%argument = type { ptr, i64, ptr, i64, i64 }
; PyArrayObject after the object header: data, rank, shape, strides, base, dtype, flags
%array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }

declare ptr @PyBool_FromLong(i64)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyLong_AsVoidPtr(ptr)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @memcmp(ptr, ptr, i64)

; Returns the array's data, or null if the array does not match its description.
define internal ptr @data_of(ptr %object, ptr %description) {
entry:
  %type.at = getelementptr i8, ptr %object, i64 $TYPE_OFFSET
  %type = load i64, ptr %type.at
  %is_array = icmp eq i64 %type, $NDARRAY
  br i1 %is_array, label %header, label %no
header:
  %array.at = getelementptr i8, ptr %object, i64 $HEADER_BYTES
  %array = load %array, ptr %array.at
  %want = load %argument, ptr %description
  %dtype = extractvalue %array %array, 5
  %want.dtype = extractvalue %argument %want, 0
  %same.dtype = icmp eq ptr %dtype, %want.dtype
  %rank.short = extractvalue %array %array, 1
  %rank = sext i32 %rank.short to i64
  %want.rank = extractvalue %argument %want, 1
  %same.rank = icmp eq i64 %rank, %want.rank
  %flags.short = extractvalue %array %array, 6
  %flags = zext i32 %flags.short to i64
  %want.flags = extractvalue %argument %want, 4
  %set = and i64 %flags, %want.flags
  %same.flags = icmp eq i64 %set, %want.flags
  %both = and i1 %same.dtype, %same.rank
  %all = and i1 %both, %same.flags
  br i1 %all, label %extents, label %no
extents:
  %shape = extractvalue %array %array, 2
  %want.shape = extractvalue %argument %want, 2
  %bytes = mul i64 %rank, 8
  %difference = call i32 @memcmp(ptr %shape, ptr %want.shape, i64 %bytes)
  %same.shape = icmp eq i32 %difference, 0
  %data = extractvalue %array %array, 0
  %result = select i1 %same.shape, ptr %data, ptr null
  ret ptr %result
no:
  ret ptr null
}

define ptr @call(ptr %address, ptr %arrays) {
entry:
  %kernel.at = call ptr @PyLong_AsVoidPtr(ptr %address)
  %kernel = load %kernel, ptr %kernel.at
  %inputs = extractvalue %kernel %kernel, 3
  %count = extractvalue %kernel %kernel, 4
  %descriptions = extractvalue %kernel %kernel, 5
  %starts = alloca ptr, i64 %count
  %ends = alloca ptr, i64 %count
  %given = call i64 @PyTuple_Size(ptr %arrays)
  %enough = icmp eq i64 %given, %count
  br i1 %enough, label %argument, label %refuse
argument:
  %n = phi i64 [0, %entry], [%n.next, %accepted]
  %object = call ptr @PyTuple_GetItem(ptr %arrays, i64 %n)
  %description = getelementptr %argument, ptr %descriptions, i64 %n
  %start = call ptr @data_of(ptr %object, ptr %description)
  %wrong = icmp eq ptr %start, null
  br i1 %wrong, label %refuse, label %note
note:
  %bytes.at = getelementptr %argument, ptr %description, i64 0, i32 3
  %bytes = load i64, ptr %bytes.at
  %end = getelementptr i8, ptr %start, i64 %bytes
  %start.at = getelementptr ptr, ptr %starts, i64 %n
  %end.at = getelementptr ptr, ptr %ends, i64 %n
  store ptr %start, ptr %start.at
  store ptr %end, ptr %end.at
  %is_output = icmp sge i64 %n, %inputs
  br i1 %is_output, label %earlier, label %accepted
earlier:
  %m = phi i64 [0, %note], [%m.next, %compare]
  %more = icmp slt i64 %m, %n
  br i1 %more, label %compare, label %accepted
compare:
  %other.start.at = getelementptr ptr, ptr %starts, i64 %m
  %other.end.at = getelementptr ptr, ptr %ends, i64 %m
  %other.start = load ptr, ptr %other.start.at
  %other.end = load ptr, ptr %other.end.at
  %starts_before = icmp ult ptr %start, %other.end
  %ends_after = icmp ugt ptr %end, %other.start
  %overlap = and i1 %starts_before, %ends_after
  %m.next = add i64 %m, 1
  br i1 %overlap, label %refuse, label %earlier
accepted:
  %n.next = add i64 %n, 1
  %remain = icmp slt i64 %n.next, %count
  br i1 %remain, label %argument, label %take
take:
  %in_use.at = getelementptr %kernel, ptr %kernel.at, i64 0, i32 2
  %in_use = atomicrmw xchg ptr %in_use.at, i64 1 acquire
  %free = icmp eq i64 %in_use, 0
  br i1 %free, label %run, label %refuse
run:
  %function = extractvalue %kernel %kernel, 0
  %scratch = extractvalue %kernel %kernel, 1
  %thread = call ptr @PyEval_SaveThread()
  %status = call i64 %function(ptr %starts, ptr %scratch, ptr @launch)
  store atomic i64 0, ptr %in_use.at release, align 8
  call void @PyEval_RestoreThread(ptr %thread)
  %in_range = icmp eq i64 %status, 0
  br i1 %in_range, label %succeed, label %fail
succeed:
  %ran = call ptr @PyBool_FromLong(i64 1)
  ret ptr %ran
fail:
  %failed = call ptr @PyLong_FromLongLong(i64 %status)
  ret ptr %failed
refuse:
  %refused = call ptr @PyBool_FromLong(i64 0)
  ret ptr %refused
}
