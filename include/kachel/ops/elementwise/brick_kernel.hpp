// The brick kernel does the map kernel's work where odd or short dimensions leave that no vectors. A block copies its
// brick of each input to shared memory as it lies, and gathers the result from there. So all of global memory moves in
// aligned vectors, and only shared memory element by element.
#pragma once

#include "kachel/ops/elementwise/brick_arguments.hpp"
#include "kachel/ops/elementwise/mapped.hpp"
#include "kachel/tile/async.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// One of an array's runs in a brick.
template <int Digits>
struct BrickRun {
  int digits[Digits + 1] = {};
  int offset = 0;
  bool exists = true;

  KACHEL_DEVICE BrickRun(const BrickRuns& runs, int index, u32 lasts) {
    if constexpr (Digits == 0) exists = index == 0;
    KACHEL_UNROLL
    for (int i = 0; i < Digits; ++i) {
      const BrickDigit& digit = runs.digits[i];
      const int rest = i + 1 < Digits ? digit.extent.quotient(index) : 0;
      digits[i] = index - rest * digit.extent.value;
      exists &= digits[i] < digit.length.in(lasts);
      index = rest;
    }
    // The offset of a run past the last could overflow.
    offset = exists ? along(runs.digits) : 0;
  }

  template <class Stride>
  KACHEL_DEVICE int along(const Stride* strides) const {
    u32 sum = 0;
    KACHEL_UNROLL
    for (int i = 0; i < Digits; ++i) sum += static_cast<u32>(digits[i]) * static_cast<u32>(stride_of(strides[i]));
    return static_cast<int>(sum);
  }

 private:
  static KACHEL_DEVICE int stride_of(int stride) { return stride; }
  static KACHEL_DEVICE int stride_of(const BrickDigit& digit) { return digit.stride; }
};

/// Function is as for mapped(), and Inputs counts the inputs from 0.
template <BrickConfig C, class Function, int... Inputs>
struct BrickKernel {
  using Arguments = BrickArguments<sizeof...(Inputs)>;
  static constexpr int kThreads = C.threads;
  /// Gathering single bytes takes so many instructions that it pays to have more threads, for which cp.async leaves the
  /// registers. Wider types are faster without it.
  static constexpr bool kIsAsync =
      !is_amd(kArch) && sizeof...(Inputs) <= 2 &&
      ((bits_of(C.inputs[Inputs].type) == 8 && C.inputs[Inputs].stage_bytes == kBrickLoadBytes) && ...);
  static constexpr int kBlocksPerSm = (kIsAsync ? 1536 : 1024) / C.threads;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const Brick brick = own_brick(arguments);
    wait_for_previous_kernel();
    let_next_kernel_start();
    (fill_stage<Inputs>(arguments.inputs[Inputs], brick), ...);
    if constexpr (kIsAsync) {
      commit_async_loads();
      wait_async_loads<0>();
    }
    sync_shared(kThreads);
    store_vectors(arguments, brick);
    store_ends(arguments, brick);
  }

 private:
  using Global = InGlobalMemory<false, false>;
  using Shared = InSharedMemory<SharedAddress>;
  using OutRun = BrickRun<C.digits>;
  static constexpr int kOutBytes = bits_of(C.out) / 8;
  static constexpr int kVector = C.vector;
  static constexpr int kSector = kSectorBytes / kOutBytes;

  /// It has the addresses of its first element.
  struct Brick {
    char* out;
    char* inputs[sizeof...(Inputs)];
    u32 lasts = 0;
  };

  static KACHEL_DEVICE Brick own_brick(const Arguments& arguments) {
    Brick brick{arguments.out.data, {arguments.inputs[Inputs].runs.data...}};
    int index = block_index();
    KACHEL_NO_UNROLL
    for (int dim = 0; dim < arguments.grid_rank; ++dim) {
      const int rest = arguments.grid[dim].quotient(index);
      const int digit = index - rest * arguments.grid[dim].value;
      brick.lasts |= (digit + 1 == arguments.grid[dim].value ? 1U : 0U) << dim;
      brick.out += digit * arguments.out.grid_strides[dim];
      ((brick.inputs[Inputs] += digit * arguments.inputs[Inputs].runs.grid_strides[dim]), ...);
      index = rest;
    }
    return brick;
  }

  /// Returns how far the address that lies `offset` after `start` is past a multiple of `alignment`.
  static KACHEL_DEVICE int phase_of(const char* start, int offset, int alignment) {
    return static_cast<int>((static_cast<u32>(bit_cast<u64>(start)) + static_cast<u32>(offset)) & (alignment - 1));
  }

  static KACHEL_DEVICE SharedAddress stage_of(const BrickInput& input, const char* first) {
    return shared_memory() + (input.stage + phase_of(first, 0, kBrickLoadBytes));
  }

  /// One of the aligned vectors that cover an input's runs.
  struct Vector {
    SharedAddress to;
    char* from;
    bool is_whole;  ///< It is wanted, and lies in the array's memory. One that lies there in part has been copied.
  };

  template <int Input>
  static KACHEL_DEVICE void fill_stage(const BrickInput& input, const Brick& brick) {
    constexpr int kBytes = bits_of(C.inputs[Input].type) / 8;
    constexpr i64 kFar = 1 << 30;
    const BrickRuns& runs = input.runs;
    char* const first = brick.inputs[Input];
    const int length = runs.length.in(brick.lasts) * kBytes;
    const auto lowest = static_cast<int>(greater(input.lowest - (first - runs.data), -kFar));
    const auto end = static_cast<int>(lesser(input.end - (first - runs.data), kFar));
    const auto vector_at = [&](int item) KACHEL_INLINE_LAMBDA {
      const int index = runs.vectors.quotient(item);
      const BrickRun<C.inputs[Input].digits> run(runs, index, brick.lasts);
      const int along =
          (item - index * runs.vectors.value) * kBrickLoadBytes - phase_of(first, run.offset, kBrickLoadBytes);
      const int offset = run.offset + along;
      const bool is_wanted = run.exists && along < length;
      const Vector vector{stage_of(input, first) + (run.along(input.own_strides) + along), first + offset,
                          is_wanted && offset >= lowest && offset + kBrickLoadBytes <= end};
      if (is_wanted && !vector.is_whole) copy_within<kBytes>(vector.to, vector.from, lowest - offset, end - offset);
      return vector;
    };
    copy_vectors<C.inputs[Input].stage_bytes>(runs.count * runs.vectors.value, vector_at);
  }

  template <int StageBytes, class VectorAt>
  static KACHEL_DEVICE void copy_vectors(int count, const VectorAt& vector_at) {
    if constexpr (kIsAsync) {
      KACHEL_NO_UNROLL
      for (int item = thread_index(); item < count; item += kThreads) {
        const Vector vector = vector_at(item);
        if (vector.is_whole) arch::copy_async<kBrickLoadBytes>(vector.to, vector.from, true);
      }
    } else {
      KACHEL_NO_UNROLL
      for (int start = thread_index(); start < count; start += kBrickLoads * kThreads) {
        Packet<kBrickLoadBytes> values[kBrickLoads] = {};
        SharedAddress places[kBrickLoads] = {};
        bool loaded[kBrickLoads] = {};
        KACHEL_UNROLL
        for (int i = 0; i < kBrickLoads; ++i) {
          if (start + i * kThreads >= count) continue;
          const Vector vector = vector_at(start + i * kThreads);
          places[i] = vector.to;
          loaded[i] = vector.is_whole;
          values[i] = Global::read<kBrickLoadBytes>(vector.from, vector.is_whole);
        }
        KACHEL_UNROLL
        for (int i = 0; i < kBrickLoads; ++i) put_in_stage<StageBytes>(places[i], values[i], loaded[i]);
      }
    }
  }

  /// Copies the part of a vector that lies in the array's memory.
  template <int Bytes>
  static KACHEL_DEVICE void copy_within(SharedAddress to, char* from, int lowest, int end) {
    KACHEL_NO_UNROLL
    for (int at = greater(lowest, 0); at < lesser(end, int{kBrickLoadBytes}); at += Bytes) {
      Shared::write(to + at, Global::read<Bytes>(from + at, true), true);
    }
  }

  template <int Bytes>
  static KACHEL_DEVICE void put_in_stage(SharedAddress to, const Packet<kBrickLoadBytes>& vector, bool valid) {
    KACHEL_UNROLL
    for (int at = 0; at < kBrickLoadBytes; at += Bytes) {
      Packet<Bytes> part{};
      KACHEL_UNROLL
      for (int i = 0; i < Bytes / 4; ++i) part.words[i] = vector.words[at / 4 + i];
      Shared::write(to + at, part, valid);
    }
  }

  /// Returns an input's elements for Count of the result's, from `place` on in their run.
  template <int Input, int Count>
  static KACHEL_DEVICE auto gathered(const BrickInput& input, const Brick& brick, const OutRun& run, int place) {
    constexpr Type kType = C.inputs[Input].type;
    constexpr int kDigits = C.inputs[Input].run_digits;
    constexpr int kBytes = bits_of(kType) / 8;
    const int stride = C.inputs[Input].contiguous ? kBytes : input.carries[0].stride;
    const SharedAddress start = stage_of(input, brick.inputs[Input]) + (run.along(input.out_strides) + place * stride);
    const auto carried = [&](int e) KACHEL_INLINE_LAMBDA {
      SharedAddress address = start;
      KACHEL_UNROLL
      for (int i = 1; i < kDigits; ++i)
        address = address + input.carries[i].period.quotient(place + e) * input.carries[i].stride;
      return address;
    };
    Tile<kType, Distribution{}.repeat(Axis::col, Count)> tile;
    if constexpr (C.inputs[Input].one_carry) {
      const SmallDivisor& period = input.carries[1].period;
      const int before_carry = (period.quotient(place) + 1) * period.value - place;
      const SharedAddress first = carried(0);
      const SharedAddress last = carried(Count - 1);
      KACHEL_UNROLL
      for (int e = 0; e < Count; ++e) {
        const SharedAddress piece{e == 0 || e < before_carry ? first.value : last.value};
        tile.set_packet(e, Shared::read<kBytes>(piece + e * stride, true));
      }
    } else {
      KACHEL_UNROLL
      for (int e = 0; e < Count; ++e) tile.set_packet(e, Shared::read<kBytes>(carried(e) + e * stride, true));
    }
    return tile;
  }

  template <int Count>
  static KACHEL_DEVICE void store(const Arguments& arguments, const Brick& brick, const OutRun& run, int place) {
    const auto values = mapped<C.out, Function>(
        arguments.numbers, gathered<Inputs, Count>(arguments.inputs[Inputs], brick, run, place)...);
    Global::write(brick.out + (run.offset + place * kOutBytes), values.template packet<Count * kOutBytes>(0), true);
  }

  static KACHEL_DEVICE void store_vectors(const Arguments& arguments, const Brick& brick) {
    const BrickRuns& runs = arguments.out;
    const int length = runs.length.in(brick.lasts);
    KACHEL_NO_UNROLL
    for (int item = thread_index(); item < runs.count * runs.vectors.value; item += kThreads) {
      const int index = runs.vectors.quotient(item);
      const OutRun run(runs, index, brick.lasts);
      const int from_sector = (item - index * runs.vectors.value) * kVector;
      const int place = from_sector - phase_of(brick.out, run.offset, kSectorBytes) / kOutBytes;
      const int sector = place - (from_sector & (kSector - 1));
      if (run.exists && sector >= 0 && sector + kSector <= length) store<kVector>(arguments, brick, run, place);
    }
  }

  /// Each write to a part of a sector is slow, so the elements before and after a run's whole sectors go in one store.
  static KACHEL_DEVICE void store_ends(const Arguments& arguments, const Brick& brick) {
    const int length = arguments.out.length.in(brick.lasts);
    KACHEL_NO_UNROLL
    for (int item = thread_index(); item < arguments.end_count; item += kThreads) {
      const int index = arguments.ends.quotient(item);
      const OutRun run(arguments.out, index, brick.lasts);
      const int head = lesser(-(phase_of(brick.out, run.offset, kSectorBytes) / kOutBytes) & (kSector - 1), length);
      const int end = item - index * arguments.ends.value;
      const int place = end < head ? end : end + ((length - head) & -kSector);
      if (run.exists && place < length) store<1>(arguments, brick, run, place);
    }
  }
};

}  // namespace kachel::detail
