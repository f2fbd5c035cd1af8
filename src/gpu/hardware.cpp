// The chips that the simulator models, and that kernels are planned for when no GPU is at hand.
#include "gpu/hardware.hpp"

namespace kachel::detail {

namespace {

Hardware amd(const char* name, Arch arch, int units, std::int64_t l2_mebibytes, double bytes_per_second, double hertz) {
  return {.name = name,
          .arch = arch,
          .sm_count = units,
          .shared_bytes_per_block = traits_of(arch).shared_bytes,
          .shared_bytes_per_sm = traits_of(arch).shared_bytes * (arch == Arch::gfx1201 ? 2 : 1),
          .l2_bytes = l2_mebibytes << 20,
          .bytes_per_second = bytes_per_second,
          .clock_hertz = hertz};
}

/// The GPCs differ from one card to the next. The other SMs take only pairs.
auto clusters_of_an_h100() {
  constexpr std::array kGpcs{18, 18, 16, 16, 16, 16, 16, 9};
  decltype(Hardware::resident_clusters) counts = {};
  for (int blocks = 1; blocks <= std::ssize(counts); ++blocks) {
    auto& by_size = counts.at(blocks - 1);
    by_size[0] = 132 * blocks / 2;
    for (int size = 3; size - 2 < std::ssize(by_size); ++size) {
      for (const int sms : kGpcs) by_size.at(size - 2) += sms * blocks / size;
    }
  }
  return counts;
}

}  // namespace

Hardware typical_hardware(Arch arch) {
  if (arch == Arch::gfx942) return amd("MI300X", arch, 304, 32, 5.3e12, 2.1e9);
  if (arch == Arch::gfx950) return amd("MI355X", arch, 256, 32, 8e12, 2.4e9);
  // A block runs on a work-group processor, which is two of its 64 compute units.
  if (arch == Arch::gfx1201) return amd("Radeon RX 9070 XT", arch, 32, 8, 0.64e12, 2.97e9);
  if (arch == Arch::sm90) {
    return {.name = "H100 SXM",
            .arch = arch,
            .sm_count = 132,
            .shared_bytes_per_block = traits_of(arch).shared_bytes,
            .shared_bytes_per_sm = 228 * 1024,
            .l2_bytes = std::int64_t{50} << 20,
            .bytes_per_second = 3.352e12,
            .clock_hertz = 1.98e9,
            .resident_clusters = clusters_of_an_h100()};
  }
  return {.name = "A100 SXM 80 GB",
          .arch = arch,
          .sm_count = 108,
          .shared_bytes_per_block = traits_of(arch).shared_bytes,
          .shared_bytes_per_sm = 164 * 1024,
          .l2_bytes = std::int64_t{40} << 20,
          .bytes_per_second = 2.039e12,
          .clock_hertz = 1.41e9};
}

}  // namespace kachel::detail
