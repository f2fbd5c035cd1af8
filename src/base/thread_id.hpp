#pragma once

#include <sys/syscall.h>
#include <unistd.h>

namespace kachel::detail {

/// glibc has gettid() only from 2.30 on, and the wheel is built for 2.28.
inline pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

}  // namespace kachel::detail
