// What CUDA's driver and HIP declare alike, to the value.
#pragma once

namespace kachel::detail::gpu {

enum class CaptureMode : int { global = 0, per_thread = 1, relaxed = 2 };
enum class CaptureStatus : int { none = 0 };

inline constexpr unsigned kNonBlockingStream = 1;

using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Event = struct OpaqueEvent*;
using Graph = struct OpaqueGraph*;
using GraphExec = struct OpaqueGraphExec*;
using Stream = void*;

}  // namespace kachel::detail::gpu
