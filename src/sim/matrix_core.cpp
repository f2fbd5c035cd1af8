#include "sim/matrix_core.hpp"

#include <array>
#include <bit>
#include <cstring>

#include "sim/arithmetic.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

constexpr int kLargestSide = 32;
constexpr int kLargestK = 64;

using Line = std::array<float, kLargestSide>;

/// By the bytes of A that a lane has.
bool exists(Arch arch, const WaveMmaForm& form) {
  const bool fp8 = arch == Arch::gfx942 ? is_fnuz(form.a) && is_fnuz(form.b) : is_fp8(form.a) && is_fp8(form.b);
  const bool others = form.a == form.b && (is_half(form.a) || form.a == Type::int8);
  const int bytes = form.side * form.k * bits_of(form.a) / (form.sparse ? 16 : 8) / traits_of(arch).lanes;
  if (arch == Arch::gfx1201) return form.side == 16 && (fp8 || others) && bytes == bits_of(form.a);
  if (!is_gfx9(arch) || (form.side != 16 && form.side != 32)) return false;
  if (form.a == Type::fp32) return form.b == form.a && bytes == 4 && !form.sparse;
  return (bytes == 8 && (fp8 || others)) || (bytes == 16 && others && !form.sparse && arch == Arch::gfx950);
}

float value_in(Type type, const void* registers, int index) {
  static const auto byte_values = [] {
    std::array<std::array<float, 256>, kTypeCount> values{};
    for (const Type each : {Type::fp8, Type::bf8, Type::fp8_fnuz, Type::bf8_fnuz, Type::int8}) {
      for (u32 code = 0; code < 256; ++code) values[static_cast<int>(each)][code] = decode(each, code);
    }
    return values;
  }();
  const auto read = [&]<class Code>(Code code) {
    std::memcpy(&code, static_cast<const u8*>(registers) + (index * sizeof code), sizeof code);
    return code;
  };
  if (type == Type::fp32) return read(float{});
  return is_half(type) ? widen(type, read(u16{})) : byte_values[static_cast<int>(type)][read(u8{})];
}

/// Which of a lane's values along K a sparse A's value `kept` stands for.
int dense_index(u32 places, int kept) {
  const u32 nibble = (places >> (4 * (kept / 2))) & 0xfU;
  if (nibble % 4 >= nibble / 4) {
    fail("nibble {} of the sparse index {:#x} is not valid: its two places must ascend", kept / 2, places);
  }
  return (4 * (kept / 2)) + static_cast<int>(kept % 2 == 0 ? nibble % 4 : nibble / 4);
}

}  // namespace

MatrixCore::MatrixCore(Arch arch, const WaveMmaForm& form) : arch_(arch), form_(form), lanes_(traits_of(arch).lanes) {
  if (exists(arch, form)) return;
  fail("{0} has no {1} wave_mma of {2} x {2} x {3} for {4} and {5}", traits_of(arch).name,
       form.sparse ? "sparse" : "dense", form.side, form.k, name_of(form.a), name_of(form.b));
}

// On gfx9 a lane has one run along K. For 16 bits on gfx12 it has two, between which lies the other half wave's first.
Coord MatrixCore::place_of_value(int lane, int index) const {
  const int run = arch_ == Arch::gfx1201 && is_half(form_.a) ? values() / 2 : values();
  return {lane % form_.side, (index % run) + (run * ((lane / form_.side) + (2 * (index / run))))};
}

Coord MatrixCore::place_of_kept_value(int lane, int index, u32 places) const {
  return place_of_value(lane, dense_index(places, index));
}

Coord MatrixCore::place_of_sum(int lane, int index) const {
  const int run = arch_ == Arch::gfx1201 ? 8 : 4;
  const int groups = lanes_ / form_.side;
  return {(index % run) + (run * ((lane / form_.side) + (groups * (index / run)))), lane % form_.side};
}

// Up to 64 products of int8 add up exactly in fp32.
void MatrixCore::multiply(std::span<WaveOperands* const> lanes) const {
  std::array<Line, kLargestK> b;  // NOLINT(*-member-init): the lanes fill in all that is read
  for (int lane = 0; lane < lanes_; ++lane) {
    for (int i = 0; i < values(); ++i) {
      const Coord where = place_of_value(lane, i);
      b[where.col][where.row] = value_in(form_.b, lanes[lane]->b, i);
    }
  }
  std::array<Line, kLargestSide> products{};
  for (int lane = 0; lane < lanes_; ++lane) {
    for (int i = 0; i < values() / (form_.sparse ? 2 : 1); ++i) {
      const Coord where = form_.sparse ? place_of_kept_value(lane, i, lanes[lane]->places) : place_of_value(lane, i);
      const float value = value_in(form_.a, lanes[lane]->a, i);
      for (int first = 0; first < form_.side; first += 16) {
        for (int col = first; col < first + 16; ++col) products[where.row][col] += value * b[where.col][col];
      }
    }
  }
  for (int lane = 0; lane < lanes_; ++lane) {
    for (int i = 0; i < sums(); ++i) {
      const Coord where = place_of_sum(lane, i);
      const float product = products[where.row][where.col];
      if (form_.a == Type::int8) {
        static_cast<u32*>(lanes[lane]->c)[i] += static_cast<u32>(static_cast<int>(product));
      } else {
        static_cast<float*>(lanes[lane]->c)[i] += product;
      }
    }
  }
}

}  // namespace kachel::detail::sim
