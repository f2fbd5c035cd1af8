// Launches a kernel class of one's own. The compiler of the including file decides where: nvcc on a GPU, and a plain
// C++ compiler on the simulator. kachel_add_kernels, in CMake, gives each the flags that it needs.
// For AMD the file is compiled twice: clang puts each kernel that it launches into a code object, and the plain
// compiler then gets that object's bytes as KACHEL_CODE_OBJECT.
#pragma once

#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "kachel/arch/arch.hpp"
#include "kachel/core/declaration.hpp"
#include "kachel/host/buffer.hpp"
#include "kachel/host/tensor.hpp"

#if defined(KACHEL_CUDA)
#include <cuda_runtime.h>
#endif

namespace kachel {

struct LaunchOptions {
  std::int64_t blocks = 1;  ///< with 0, nothing runs
  int cluster = 1;          ///< blocks in a cluster, which must divide `blocks`. More than 1 needs sm90
  int shared_bytes = 0;     ///< with 0, the class's kSharedBytes if it has one
  Stream stream = nullptr;
  /// Lets the kernel start before the stream's previous one has ended, where the target can. Each thread must call
  /// wait_for_previous_kernel() before it writes global memory, or reads any but `read_early`.
  bool overlap = false;
  /// An address in each Buffer that no unfinished kernel writes. Only the simulator looks at them.
  std::vector<const void*> read_early = {};
  /// Starts no more blocks than the device holds at once, for a kernel that walks over its tiles by block_count().
  bool persistent = false;
};

/// Returns the map for TMA's copies between views in swizzled_layout(tensor.type, shape, contiguous, swizzle_bytes) and
/// the matrices in the tensor's last two dimensions, of which it has up to five. It needs an sm90 device, and holds the
/// tensor's address without owning it.
TensorMap make_tensor_map(const ConstTensor& tensor, Coord shape, Axis contiguous = Axis::col, int swizzle_bytes = 128);

inline TensorMap make_tensor_map(const ConstMatrix& matrix, Coord shape, Axis contiguous = Axis::col,
                                 int swizzle_bytes = 128) {
  return make_tensor_map(ConstTensor(matrix), shape, contiguous, swizzle_bytes);
}

namespace detail {

namespace sim {
class Machine;
}

/// Converts to any InArray, OutArray, InMap or OutMap.
class ArrayArgument {
 public:
  ArrayArgument(const ConstTensor& tensor, std::string_view name) : tensor_(tensor), name_(name) {}

  template <class Member>
    requires requires { Member::kDeclared; }
  operator Member() const {  // NOLINT(google-explicit-constructor): the member's type says what to check
    Member member;
    write(Member::kDeclared, &member);
    return member;
  }

 private:
  void write(const Declared& declared, void* member) const;

  ConstTensor tensor_;
  std::string_view name_;
};

/// These are the constants of a kernel's class.
struct KernelClass {
  int threads = 0;
  int blocks_per_sm = 1;
  int shared_bytes = 0;
};

/// An AMD code object that lies in the program, and one of its kernels.
struct EmbeddedKernel {
  std::string_view code_object = {};
  const char* digest = nullptr;
  const char* entry_type = nullptr;  ///< the mangled name of HipEntry<Kernel>
};

/// A kernel that was compiled with the program. Exactly one of the last three members is set.
struct LinkedKernel {
  KernelClass constants;
  Arch arch = Arch::sm90;  ///< that the simulator models, or that the code object is for
  void (*simulate)(sim::Machine*, const void* arguments) = nullptr;
  void* (*find_cuda_function)() = nullptr;  ///< in the current context
  EmbeddedKernel embedded = {};
};

void launch_linked(const LinkedKernel& kernel, Device device, const LaunchOptions& options, const void* arguments);

#if defined(KACHEL_CUDA)

#define KACHEL_LAUNCHES_ON on_cuda

/// The numbers are in the name so that the kernel is not found if host and device code disagree about them.
template <class Kernel, int Threads, int ArgumentBytes>
__global__ void __launch_bounds__(Threads, Kernel::kBlocksPerSm)
    enter(const __attribute__((grid_constant)) typename Kernel::Arguments arguments) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  // The launch may overlap, but as sm80 code the kernel's own wait is empty.
  if constexpr (kArch == Arch::sm80) arch::wait_for_previous_kernel();
#endif
  Kernel::run(arguments);
}

template <class Kernel>
void* find_cuda_function() {
  const auto entry = enter<Kernel, Kernel::kThreads, sizeof(typename Kernel::Arguments)>;
  cudaFunction_t function = nullptr;
  const cudaError_t status = cudaGetFuncBySymbol(&function, reinterpret_cast<const void*>(entry));
  if (status == cudaSuccess) return function;
  cudaGetLastError();  // or the program's next check of its own calls would find it
  throw Unavailable(std::string("CUDA could not find the kernel's code: ") + cudaGetErrorString(status) +
                    ". Compile it for this GPU, with kThreads and Arguments that do not depend on kArch.");
}

#elif defined(KACHEL_HIP)

#if !defined(__HIP_DEVICE_COMPILE__)
#error "For kachel::launch on an AMD GPU, compile this file with kachel_add_kernels(... FOR gfx942 ...), not as HIP."
#endif

#define KACHEL_LAUNCHES_ON on_hip

template <class Kernel>
KACHEL_HIP_ENTRY(enter, Kernel)

#elif defined(KACHEL_CODE_OBJECT)

#define KACHEL_LAUNCHES_ON on_hip

/// The mangled name of enter<Kernel> in the code object follows from that of this type.
template <class Kernel>
struct HipEntry {};

#else

#define KACHEL_LAUNCHES_ON on_simulator

template <class Kernel>
void simulate(sim::Machine* machine, const void* arguments) {
  sim::current_machine = machine;
  machine->set_launch_bounds(Kernel::kThreads, Kernel::kBlocksPerSm);
  Kernel::run(*static_cast<const typename Kernel::Arguments*>(arguments));
}

#endif

}  // namespace detail

/// Gives the value for an InArray, OutArray, InMap or OutMap among a kernel's Arguments. The conversion throws BadCall,
/// which calls the array `name`, if the array is not what that member declares.
inline detail::ArrayArgument array_argument(const ConstTensor& array, std::string_view name = "an array") {
  return {array, name};
}

// So that the linker keeps each compiler's definitions apart.
inline namespace KACHEL_LAUNCHES_ON {

/// Where this file's kernels run: on that GPU, or on the CPU if they are compiled for the simulator.
constexpr Device kernel_device([[maybe_unused]] int gpu = 0) {
#if defined(KACHEL_CUDA)
  return Device::cuda(gpu);
#elif defined(KACHEL_HIP) || defined(KACHEL_CODE_OBJECT)
  return Device::hip(gpu);
#else
  return Device::cpu();
#endif
}

/// On a GPU it never waits, and may be captured in a graph. The simulator returns when the kernel has ended, and throws
/// Error for its first fault. There, all global memory that the kernel touches must lie in Buffers.
template <class Kernel>
void launch(Device device, const LaunchOptions& options, const typename Kernel::Arguments& arguments) {
  detail::check_kernel_class<Kernel>();
  detail::LinkedKernel kernel{{Kernel::kThreads, Kernel::kBlocksPerSm, detail::kSharedBytesOf<Kernel>}, kArch};
#if defined(KACHEL_CUDA)
  kernel.find_cuda_function = detail::find_cuda_function<Kernel>;
#elif defined(KACHEL_HIP)
  static_cast<void>(&detail::enter<Kernel>);  // which instantiates it
#elif defined(KACHEL_CODE_OBJECT)
  kernel.embedded = {{KACHEL_CODE_OBJECT, sizeof(KACHEL_CODE_OBJECT)},
                     KACHEL_CODE_OBJECT_DIGEST,
                     typeid(detail::HipEntry<Kernel>).name()};
#else
  kernel.simulate = detail::simulate<Kernel>;
#endif
  detail::launch_linked(kernel, device, options, &arguments);
}

}  // namespace KACHEL_LAUNCHES_ON

#undef KACHEL_LAUNCHES_ON

}  // namespace kachel
