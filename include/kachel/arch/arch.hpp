// Picks the instruction functions for the target being compiled, and defines how a kernel is entered there.
//
// A kernel is a class with `Arguments`, `kThreads`, `kBlocksPerSm` and `static void run(const Arguments&)`.
// KACHEL_EXPORT_KERNEL(name, Class) gives it an entry point with an unmangled name.
// KACHEL_EXPECT(condition, "what is wrong otherwise") is tested on the simulator, and costs a GPU's compiler nothing.
#pragma once

#include "kachel/core/hardware.hpp"

#if defined(KACHEL_CUDA)

#include "kachel/arch/wgmma.hpp"

#define KACHEL_EXPECT(condition, otherwise) static_cast<void>(0)

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define KACHEL_ARCH sm80
#else
#define KACHEL_ARCH sm90  // This includes nvcc's host pass, which must accept every kernel.
#endif

#define KACHEL_EXPORT_KERNEL(name, Kernel)                                                             \
  extern "C" __attribute__((global, launch_bounds(Kernel::kThreads, Kernel::kBlocksPerSm))) void name( \
      const __attribute__((grid_constant)) Kernel::Arguments arguments) {                              \
    Kernel::run(arguments);                                                                            \
  }

#elif defined(KACHEL_HIP)

#if defined(__gfx1201__)
#include "kachel/arch/gfx12.hpp"
#define KACHEL_ARCH gfx1201
#elif defined(__gfx942__)
#include "kachel/arch/gfx9.hpp"
#define KACHEL_ARCH gfx942
#elif defined(__gfx950__) || !defined(__HIP_DEVICE_COMPILE__)
#include "kachel/arch/gfx9.hpp"
#define KACHEL_ARCH gfx950
#else
#error "Kachel has kernels for gfx942, gfx950 and gfx1201"
#endif

#define KACHEL_EXPECT(condition, otherwise) static_cast<void>(0)

// The compiler limits registers by the waves that must fit on one of a compute unit's four SIMDs. It would copy a
// parameter to scratch memory where that is indexed at run time, so the kernel reads the arguments where they lie.
#define KACHEL_HIP_ENTRY(name, Kernel)                                                                              \
  __attribute__((                                                                                                   \
      global, amdgpu_flat_work_group_size(1, Kernel::kThreads),                                                     \
      amdgpu_waves_per_eu(::kachel::ceil_div(Kernel::kThreads / ::kachel::kLanes * Kernel::kBlocksPerSm, 4)))) void \
  name(const typename Kernel::Arguments) {                                                                          \
    Kernel::run(*(const typename Kernel::Arguments*)__builtin_amdgcn_kernarg_segment_ptr());                        \
  }

#define KACHEL_EXPORT_KERNEL(name, Kernel) extern "C" KACHEL_HIP_ENTRY(name, Kernel)

#else

#include "kachel/sim/amd.hpp"
#include "kachel/sim/sm90.hpp"
#include "kachel/sim/words.hpp"

#define KACHEL_EXPECT(condition, otherwise) ::kachel::detail::arch::expect(condition, otherwise)

#define KACHEL_SIMULATED

#if !defined(KACHEL_ARCH)
#define KACHEL_ARCH sm90
#endif

#define KACHEL_EXPORT_KERNEL(name, Kernel)                                                             \
  extern "C" __attribute__((visibility("default"))) void name(::kachel::detail::sim::Machine* machine, \
                                                              const void* arguments) {                 \
    ::kachel::detail::sim::current_machine = machine;                                                  \
    machine->set_launch_bounds(Kernel::kThreads, Kernel::kBlocksPerSm);                                \
    Kernel::run(*static_cast<const Kernel::Arguments*>(arguments));                                    \
  }

#endif

namespace kachel {

/// This code is being compiled for this instruction set.
inline constexpr Arch kArch = Arch::KACHEL_ARCH;
inline constexpr int kLanes = detail::traits_of(kArch).lanes;

namespace detail {

#if defined(KACHEL_SIMULATED)
inline constexpr bool kSimulated = true;
#else
inline constexpr bool kSimulated = false;
#endif

}  // namespace detail
}  // namespace kachel
