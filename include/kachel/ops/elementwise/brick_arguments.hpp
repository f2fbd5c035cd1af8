// What the brick kernel is compiled for, and what it learns at run time.
//
// A *brick* is a box of the result's indices, with any length along each dimension. In each array it consists of *runs*
// of contiguous elements, which may start at any address. The dimensions that are not part of a run count the runs.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/core/number.hpp"
#include "kachel/ops/elementwise/operands.hpp"
#include "kachel/ops/transpose_arguments.hpp"

namespace kachel::detail {

inline constexpr int kMostBrickDigits = 6;
/// Inputs are loaded in aligned vectors of this size, which may reach beyond a run.
inline constexpr int kBrickLoadBytes = 16;
/// A thread has this many of an input's vectors in flight.
inline constexpr int kBrickLoads = 6;

/// Divides with one instruction. A number times the divisor must stay under 2^32.
struct SmallDivisor {
  int value = 1;
  u32 multiplier = ~0U;

  static KACHEL_CONSTEXPR SmallDivisor of(int value) { return {value, ~0U / static_cast<u32>(value)}; }

  KACHEL_CONSTEXPR int quotient(int number) const {
    return static_cast<int>(static_cast<u64>(static_cast<u32>(number + 1)) * multiplier >> 32);
  }
};

struct BrickInputConfig {
  Type type = Type::fp32;
  u8 digits = 0;            ///< So many dimensions count its own runs.
  u8 run_digits = 0;        ///< So many lead through its stage along a run of the result.
  u8 stage_bytes = 4;       ///< An element's address in the stage equals the global one modulo this.
  bool one_carry = false;   ///< A vector of the result is in at most two evenly spaced pieces in the stage.
  bool contiguous = false;  ///< The elements of such a piece are neighbours.
};

struct BrickConfig {
  BrickInputConfig inputs[kMostMapInputs] = {};
  Type out = Type::fp32;
  u8 digits = 0;  ///< So many dimensions count the result's runs.
  u8 vector = 1;  ///< A thread gathers and stores this many neighbouring elements.
  u8 input_count = 0;
  int threads = 256;
};

/// A length in a brick, which is shorter in the last bricks along one dimension of the grid.
struct BrickLength {
  u16 usual = 1;
  u16 last = 1;
  u32 grid_bit = 0;

  /// `lasts` has a bit for each dimension of the grid along which the brick is the last.
  KACHEL_CONSTEXPR int in(u32 lasts) const { return (lasts & grid_bit) != 0 ? last : usual; }
};

struct BrickDigit {
  SmallDivisor extent = {};
  BrickLength length = {};
  int stride = 0;  ///< All strides here count bytes.
};

struct BrickRuns {
  char* data = nullptr;
  i64 grid_strides[kMaxDigits] = {};
  BrickDigit digits[kMostBrickDigits] = {};  ///< The fastest comes first.
  BrickLength length = {};
  SmallDivisor vectors = {};  ///< So many aligned vectors cover any run.
  int count = 1;
};

/// A place along a run of the result adds `stride` to an address in a stage for each whole `period` that it has.
struct BrickCarry {
  SmallDivisor period = {};
  int stride = 0;
};

struct BrickInput {
  BrickRuns runs = {};
  i64 lowest = 0;  ///< The array's memory lies between these two offsets from runs.data.
  i64 end = 0;
  int stage = 0;                              ///< The first element lies up to a vector further on in shared memory.
  int own_strides[kMostBrickDigits] = {};     ///< These lead through the stage for its own digits,
  int out_strides[kMostBrickDigits] = {};     ///< these for the digits of the result's runs,
  BrickCarry carries[kMostBrickDigits] = {};  ///< and these along such a run. The first period is 1.
};

/// A kernel's arguments are the start of the host's, which have room for the most inputs.
template <int Inputs = kMostMapInputs>
struct BrickArguments {
  Divisor grid[kMaxDigits] = {};  ///< These count the bricks along each dimension that has several.
  int grid_rank = 0;
  SmallDivisor ends = {};  ///< A run of the result has at most so many elements outside its whole sectors.
  int end_count = 0;
  MapNumbers numbers = {};
  BrickRuns out = {};
  BrickInput inputs[Inputs] = {};
};

}  // namespace kachel::detail
