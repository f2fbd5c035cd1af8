// The instructions that only arch/amd.hpp, gfx9.hpp and gfx12.hpp have.
#include <atomic>
#include <bit>
#include <cstring>

#include "sim/cluster.hpp"
#include "sim/fault.hpp"
#include "sim/matrix_core.hpp"

namespace kachel::detail::sim {
namespace {

std::atomic<int> extra_loads_in_flight = 0;

struct SharedLoadOperands {
  SharedAddress to;
  const char* start = nullptr;
};

struct TransposedOperands {
  std::array<u8, 16> addressed = {};
  void* received = nullptr;
};

/// The lane, among 16, that addresses this line and column of their block.
int addressing_lane(bool global, int bits, int line, int column) {
  if (!global) return bits == 16 ? (4 * line) + (column / 4) : (2 * line) + (column / 8);
  return bits == 16 ? line + (8 * (column / 8)) : (line % 4) + (4 * (column / 8)) + (8 * (line / 4));
}

void transpose_lanes(std::span<TransposedOperands* const> lanes, bool global, int bits) {
  const auto size = static_cast<std::size_t>(bits / 8);
  const int lines = global || bits == 8 ? 8 : 4;  // and as many columns does a lane address
  for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
    const auto column = static_cast<int>(lane % 16);
    for (int line = 0; line < lines; ++line) {
      const TransposedOperands& from = *lanes[lane - column + addressing_lane(global, bits, line, column)];
      std::memcpy(static_cast<u8*>(lanes[lane]->received) + (line * size), &from.addressed[column % lines * size],
                  size);
    }
  }
}

}  // namespace

void leave_more_loads_in_flight(int count) { extra_loads_in_flight = count; }

void Cluster::require(bool has_it, std::string_view instruction) const {
  if (!has_it) fail("{} has no instruction {}", traits_of(arch_).name, instruction);
}

char* Cluster::buffer_byte(BufferAddress address, int bytes, bool valid) const {
  require(is_amd(arch_), "that takes a BufferAddress");
  if (valid && u64{address.offset} + bytes > BufferAddress::kReach) {
    fail("the offset {:#x} is beyond a buffer's reach of 2 GiB", address.offset);
  }
  return address.start + address.offset;
}

// The counter has a group for each load. Loads from a plain address are left out of it: a wave skips one in which no
// lane is valid, so no wait may rely on them.
void Cluster::load_buffer(u32* words, BufferAddress address, int bytes, bool valid) {
  enter("load");
  read_global(words, buffer_byte(address, bytes, valid), bytes, valid, "load");
  own_state().copies.commit();
}

void Cluster::store_buffer(BufferAddress address, const u32* words, int bytes, bool valid) {
  enter("store");
  write_global(buffer_byte(address, bytes, valid), words, bytes, valid);
}

void Cluster::load_to_shared(SharedAddress to, BufferAddress from, int bytes, bool valid) {
  enter("load_to_shared");
  require(is_gfx9(arch_) && (bytes == 4 || bytes == traits_of(arch_).async_bytes), "load_to_shared of this width");
  SharedLoadOperands own{to, from.start};
  if (meet_whole_warp("load_to_shared", &own)) {
    const auto lanes = operands_of_wave<SharedLoadOperands>();
    for (int lane = 0; lane < std::ssize(lanes); ++lane) {
      if (lanes[lane]->start != lanes[0]->start) fail("load_to_shared needs a window with one origin in all lanes");
      if (lanes[lane]->to.value == (lanes[0]->to + lane * bytes).value) continue;
      fail("load_to_shared writes lane after lane from shared address {:#x}, but lane {} wants {:#x}",
           lanes[0]->to.value, lane, lanes[lane]->to.value);
    }
  }
  start_copy(to, buffer_byte(from, bytes, valid), bytes, valid, "load_to_shared");
  own_state().copies.commit();
}

void Cluster::wait_loads(int in_flight) {
  require(is_gfx9(arch_), "wait_loads");
  finish_copies(in_flight + extra_loads_in_flight);
}

void Cluster::load_shared_transposed(u32* words, SharedAddress address, int bits) {
  enter("load_transposed");
  require(arch_ == Arch::gfx950, "load_transposed from shared memory");
  TransposedOperands own{.received = words};
  std::memcpy(own.addressed.data(), own_block().shared.at(address.value, 8, 8, "load_transposed"), 8);
  check_shared({own_warp().rank, address.value, 8}, {});
  if (meet_whole_warp("load_transposed", &own)) transpose_lanes(operands_of_wave<TransposedOperands>(), false, bits);
}

void Cluster::load_global_transposed(u32* words, const char* address, int bits, bool valid) {
  enter("load_transposed");
  require(arch_ == Arch::gfx1201, "load_transposed from global memory");
  TransposedOperands own{.received = words};
  read_global(own.addressed.data(), address, bits, valid, "load_transposed");  // eight elements
  if (meet_whole_warp("load_transposed", &own)) transpose_lanes(operands_of_wave<TransposedOperands>(), true, bits);
}

void Cluster::wave_mma(const WaveMmaForm& form, void* c, const void* a, const void* b, u32 places) {
  enter("wave_mma");
  WaveOperands own{c, a, b, places};
  if (meet_whole_warp("wave_mma", &own)) MatrixCore(arch_, form).multiply(operands_of_wave<WaveOperands>());
}

}  // namespace kachel::detail::sim
