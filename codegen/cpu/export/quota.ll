; The CPU quota of the program's control group, which is how a container's cores are limited.
;
; It follows the rule of cgroups.py, for groups that are mounted in the usual places: the tightest
; quota of the group and those above it counts, rounded down to whole processors.

@membership = private constant [18 x i8] c"/proc/self/cgroup\00"
@group_file = private constant [24 x i8] c"/sys/fs/cgroup%s%.*s/%s\00"
@line_end = private constant [2 x i8] c"\0A\00"
@nothing = private constant [1 x i8] c"\00"
@unified = private constant [5 x i8] c"0::/\00"
@cpu.max = private constant [8 x i8] c"cpu.max\00"
@cpu.alone = private constant [7 x i8] c":cpu:/\00"
@cpu.first = private constant [15 x i8] c":cpu,cpuacct:/\00"
@cpu.last = private constant [7 x i8] c",cpu:/\00"
@cpu.mount = private constant [5 x i8] c"/cpu\00"
@cpu.quota = private constant [17 x i8] c"cpu.cfs_quota_us\00"
@cpu.period = private constant [18 x i8] c"cpu.cfs_period_us\00"

declare i32 @open(ptr, i32, ...)
declare i64 @read(i32, ptr, i64)
declare i32 @close(i32)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @strstr(ptr, ptr)
declare ptr @strchr(ptr, i32)
declare i64 @strcspn(ptr, ptr)

; Puts up to %room bytes of a file at %text, and then a zero, whose address it returns.
define internal ptr @read_text(ptr %name, ptr %text, i64 %room) {
entry:
  store i8 0, ptr %text
  %file = call i32 (ptr, i32, ...) @open(ptr %name, i32 u0x80000) ; O_RDONLY | O_CLOEXEC
  %opened = icmp sge i32 %file, 0
  br i1 %opened, label %take, label %none
take:
  %result = call i64 @read(i32 %file, ptr %text, i64 %room)
  call i32 @close(i32 %file)
  %count = call i64 @llvm.smax.i64(i64 %result, i64 0)
  %end = getelementptr i8, ptr %text, i64 %count
  store i8 0, ptr %end
  ret ptr %end
none:
  ret ptr %text
}

; Lowers %cores to the quota of one hierarchy. %marker starts the group's path in %groups, and the
; files %quota.name and %period.name, read one after the other, start with the quota and its period.
define internal i64 @within_quota(i64 %cores, ptr %groups, ptr %marker, ptr %mount,
                                  ptr %quota.name, ptr %period.name) {
entry:
  %name = alloca [4096 x i8]
  %text = alloca [128 x i8]
  %rest.at = alloca ptr
  %line = call ptr @strstr(ptr %groups, ptr %marker)
  %absent = icmp eq ptr %line, null
  br i1 %absent, label %done, label %start
start:
  %path = call ptr @strchr(ptr %line, i32 47) ; a slash
  %whole = call i64 @strcspn(ptr %path, ptr @line_end)
  br label %prefix
prefix:
  %length = phi i64 [%whole, %start], [%shorter, %next]
  %least = phi i64 [%cores, %start], [%least.next, %next]
  %after.at = getelementptr i8, ptr %path, i64 %length
  %after = load i8, ptr %after.at
  %is_above = icmp eq i8 %after, 47
  %is_own = icmp eq i64 %length, %whole
  %is_group = or i1 %is_above, %is_own
  br i1 %is_group, label %look, label %next
look:
  %width = trunc i64 %length to i32
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %name, i64 4096, ptr @group_file, ptr %mount,
                                          i32 %width, ptr %path, ptr %quota.name)
  %middle = call ptr @read_text(ptr %name, ptr %text, i64 63)
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %name, i64 4096, ptr @group_file, ptr %mount,
                                          i32 %width, ptr %path, ptr %period.name)
  call ptr @read_text(ptr %name, ptr %middle, i64 63)
  %quota = call i64 @strtol(ptr %text, ptr %rest.at, i32 10) ; "max" gives 0
  %rest = load ptr, ptr %rest.at
  %period = call i64 @strtol(ptr %rest, ptr null, i32 10)
  %smaller = call i64 @llvm.smin.i64(i64 %quota, i64 %period)
  %is_set = icmp sgt i64 %smaller, 0
  br i1 %is_set, label %limit, label %next
limit:
  %rounded = udiv i64 %quota, %period
  %allowed = call i64 @llvm.smax.i64(i64 %rounded, i64 1)
  %lowered = call i64 @llvm.smin.i64(i64 %least, i64 %allowed)
  br label %next
next:
  %least.next = phi i64 [%least, %prefix], [%least, %look], [%lowered, %limit]
  %shorter = sub i64 %length, 1
  %more = icmp sgt i64 %length, 0
  br i1 %more, label %prefix, label %done
done:
  %result = phi i64 [%cores, %entry], [%least.next, %next]
  ret i64 %result
}

define internal i64 @within_quotas(i64 %cores) {
  %groups = alloca [8192 x i8]
  call ptr @read_text(ptr @membership, ptr %groups, i64 8191)
  %a = call i64 @within_quota(i64 %cores, ptr %groups, ptr @unified, ptr @nothing,
                              ptr @cpu.max, ptr @cpu.max)
  %b = call i64 @within_quota(i64 %a, ptr %groups, ptr @cpu.alone, ptr @cpu.mount,
                              ptr @cpu.quota, ptr @cpu.period)
  %c = call i64 @within_quota(i64 %b, ptr %groups, ptr @cpu.first, ptr @cpu.mount,
                              ptr @cpu.quota, ptr @cpu.period)
  %d = call i64 @within_quota(i64 %c, ptr %groups, ptr @cpu.last, ptr @cpu.mount,
                              ptr @cpu.quota, ptr @cpu.period)
  ret i64 %d
}
