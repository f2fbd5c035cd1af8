// A target compiles, caches and launches kernels: on a GPU, or on the simulator. It knows nothing of GEMM.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "kachel/core/hardware.hpp"
#include "kachel/kachel.hpp"

namespace kachel::detail {

/// What a planner may know of a GPU. The simulator gives the figures of the chip that it models.
struct Hardware {
  std::string name;
  Arch arch = Arch::sm90;
  int sm_count = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_sm = 0;  ///< on NVIDIA, each resident block takes 1024 bytes of this for the system
  std::int64_t l2_bytes = 0;
  double bytes_per_second = 0;  ///< the memory's peak
  double clock_hertz = 0;       ///< the SMs' peak
  /// How many clusters run at once: a row for each number of blocks an SM from 1, with the sizes from 2. A cluster
  /// stays inside one GPC, and some SMs take none of over two blocks.
  std::array<std::array<int, 7>, 4> resident_clusters = {};

  /// How many blocks run at once, which is 0 where there are no such clusters.
  int slots(int cluster, int blocks_per_sm) const {
    if (cluster == 1) return sm_count * blocks_per_sm;
    const int known = std::min<int>(blocks_per_sm, std::ssize(resident_clusters));
    return resident_clusters.at(known - 1).at(cluster - 2) * blocks_per_sm / known * cluster;
  }
};

/// An H100 SXM, an A100 SXM 80 GB, an MI300X, an MI355X or a Radeon RX 9070 XT.
Hardware typical_hardware(Arch arch);

/// A translation unit that may include Kachel's headers, and has one KACHEL_EXPORT_KERNEL(name, ...).
struct KernelSource {
  std::string name;
  std::string text;
};

/// Memory that a launch may touch. The simulator reports any access to global memory outside of these.
struct Region {
  const void* begin = nullptr;
  std::size_t bytes = 0;
  bool writable = false;
  bool readable_early = false;  ///< may be read in an overlapped launch before wait_for_previous_kernel()
};

struct Launch {
  std::int64_t blocks = 1;
  int threads = 0;
  int cluster = 1;  ///< blocks in a cluster; divides `blocks`
  int shared_bytes = 0;
  bool overlap = false;  ///< may start before the previous kernel of the stream has ended; ignored before sm90
  Stream stream = nullptr;
  const void* arguments = nullptr;  ///< the kernel's one parameter
  std::span<const Region> regions = {};
};

/// An array of up to five dimensions, the fastest first, and the box that one TMA copy moves.
struct TensorMapSpec {
  const void* data = nullptr;
  int element_bytes = 0;  ///< 1, 2 or 4
  int rank = 0;
  std::array<std::uint64_t, kMaxMapRank> extents = {};
  std::array<std::uint64_t, kMaxMapRank - 1> stride_bytes = {};  ///< The first dimension has none.
  std::array<std::uint32_t, kMaxMapRank> box = {};
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128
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

/// When the simulator's asynchronous operations take effect: at once, or as late as the kernel's waits allow.
enum class Completion : std::uint8_t { early, late };

/// For the launches of the whole process. The start value is KACHEL_SIM_COMPLETION ("early" or "late"), else late.
void set_sim_completion(Completion completion);

}  // namespace kachel::detail
