// The functions that only arch/amd.hpp, gfx9.hpp and gfx12.hpp have, for a kernel that is compiled for the simulator.
#pragma once

#include "kachel/sim/sm80.hpp"

namespace kachel::detail::arch {

template <int Bytes, bool ReadOnce = false>
Packet<Bytes> load(BufferAddress address, bool valid) {
  Packet<Bytes> packet{};
  sim::current_machine->load_buffer(packet.words, address, Bytes, valid);
  return packet;
}

template <int Bytes>
void store(BufferAddress address, const Packet<Bytes>& packet, bool valid) {
  sim::current_machine->store_buffer(address, packet.words, Bytes, valid);
}

template <int Bytes>
void load_to_shared(SharedAddress to, BufferAddress from, bool valid) {
  sim::current_machine->load_to_shared(to, from, Bytes, valid);
}

template <int InFlight>
void wait_loads() {
  static_assert(InFlight >= 0 && InFlight < 64, "vmcnt counts from 0 to 63");
  sim::current_machine->wait_loads(InFlight);
}

template <int Bits>
Packet<8> load_transposed(SharedAddress address) {
  Packet<8> packet{};
  sim::current_machine->load_shared_transposed(packet.words, address, Bits);
  return packet;
}

template <int Bits>
Packet<Bits> load_transposed(const char* address, bool valid) {
  Packet<Bits> packet{};
  sim::current_machine->load_global_transposed(packet.words, address, Bits, valid);
  return packet;
}

template <WaveMmaForm F, class Sum, class Word>
void wave_mma(Sum* c, const Word* a, const Word* b, u32 places) {
  static_assert(helper::is_sum_for(F.a, static_cast<Sum*>(nullptr)), "the sums are u32 for int8, and otherwise floats");
  sim::current_machine->wave_mma(F, c, a, b, places);
}

inline void schedule_fence() {}

template <Issue Kind, int Count>
void schedule_next() {}

}  // namespace kachel::detail::arch
