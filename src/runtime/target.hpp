// A target compiles, caches and launches kernels: on a GPU, or on the simulator. It knows nothing of GEMM.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "gpu/hardware.hpp"
#include "gpu/launch.hpp"
#include "gpu/tensor_map_spec.hpp"
#include "kachel/core/hardware.hpp"
#include "kachel/kachel.hpp"

namespace kachel::detail {

/// A translation unit that may include Kachel's headers, and has one KACHEL_EXPORT_KERNEL(name, ...).
struct KernelSource {
  std::string name;
  std::string text;
};

/// A compiler refused a kernel's source. The message ends with the compiler's log.
class CompileError : public Error {
 public:
  using Error::Error;

  /// Returns what the log's first error says, without its place.
  std::string_view first_error() const {
    constexpr std::string_view kMark = "error: ";
    const std::string_view all = what();
    const std::size_t found = all.find(kMark);
    const std::string_view rest = found == std::string_view::npos ? all : all.substr(found + kMark.size());
    return rest.substr(0, rest.find('\n'));
  }
};

/// How often Target::time_graph runs its graph.
struct Replays {
  int warm_up = 3;
  int timed = 15;  ///< at least 1
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void launch(const Launch& launch) const = 0;
};

/// Targets live as long as the process, and are safe to call from any thread. A CUDA target uses its device's primary
/// context. The calling thread's current context, or with HIP its current device, is left as it was found.
class Target {
 public:
  virtual ~Target() = default;

  /// "cuda:0", "hip:0" or "sim:sm90".
  virtual const std::string& name() const = 0;
  virtual Device device() const = 0;
  virtual const Hardware& hardware() const = 0;

  /// From memory, the disk cache or the compiler. Different kernels compile in parallel when several threads ask.
  /// Safe during a graph capture. The kernel lives as long as the target.
  virtual const Kernel& kernel(const KernelSource& source) = 0;

  /// Aligned to 256 bytes. Freeing it waits for the device's work, and does not break a graph capture.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  /// In the stream's order, without waiting.
  virtual void fill(void* data, std::uint8_t value, std::size_t bytes, Stream stream) = 0;
  /// Both run in the stream's order, and have finished when they return.
  virtual void upload(void* to, const void* from_host, std::size_t bytes, Stream stream) = 0;
  virtual void download(void* to_host, const void* from, std::size_t bytes, Stream stream) = 0;
  /// Waits for all streams of the device.
  virtual void synchronize() = 0;
  virtual bool is_capturing(Stream stream) = 0;

  virtual TensorMap make_tensor_map(const TensorMapSpec& spec) = 0;

  /// Captures what `enqueue` puts on the stream that it is given, and returns the median seconds of a timed replay.
  /// The simulator, whose speed means nothing, throws BadCall.
  virtual double time_graph(const std::function<void(Stream)>& enqueue, Replays replays = {}) = 0;
};

/// "cuda", "cuda:N", "hip", "hip:N", "sim:" and an Arch, or "auto": first_gpu(), else target_for(Device::cpu()), in
/// which case it says once on stderr that there is no GPU. Throws BadCall for another name, and Unavailable for a
/// missing GPU.
Target& find_target(std::string_view name);

/// cuda:0, else hip:0. Throws Unavailable, with a message that begins with "no".
Target& first_gpu();

/// A GPU's own target. For CPU memory, the simulator that KACHEL_TARGET names now, or "sim:sm90".
Target& target_for(Device device);

/// "cpu", "cuda:0" or "hip:0".
std::string to_string(Device device);

/// For the launches of the whole process. The start value is KACHEL_SIM_COMPLETION ("early" or "late"), else late.
void set_sim_completion(Completion completion);

}  // namespace kachel::detail
