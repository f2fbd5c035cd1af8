// What an entry draws its random sample calls with.
#pragma once

#include <functional>

#include "op/parameter.hpp"

namespace kachel::detail::op {

enum class SampleSize : std::uint8_t {
  small,  ///< It suits the simulator, and favours edges: nothing, one element, and lengths that are not round.
  large,  ///< It is like a model's calls, and fills a GPU.
};

/// SplitMix64's output at an index. It is the same on every platform, which the standard distributions are not.
constexpr std::uint64_t random_bits(std::uint64_t seed, std::int64_t index) {
  std::uint64_t bits = seed * 0xd1342543de82ef95U + static_cast<std::uint64_t>(index) * 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31);
}

class Sampler {
 public:
  /// It sees each extent that is drawn, and returns the one to use. So a test can give any operator any shape.
  using ChooseExtent = std::function<std::int64_t(std::int64_t drawn)>;

  Sampler(std::uint64_t seed, SampleSize size, ChooseExtent choose = std::identity())
      : seed_(seed), size_(size), choose_(std::move(choose)) {}

  bool is_large() const { return size_ == SampleSize::large; }

  /// Both ends are included.
  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(random_bits(seed_, ++drawn_) % (most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }

  template <class Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }

  /// Most are bf16, as in models. That also lets samples share their kernels.
  Type float_type() { return pick({Type::bf16, Type::bf16, Type::bf16, Type::fp16, Type::fp32}); }

  struct Range {
    std::int64_t small_most;
    std::int64_t large_least;
    std::int64_t large_most;
    std::int64_t large_multiple = 1;
  };

  /// A small extent is from 0 to small_most. A large one has its logarithm spread evenly over its range. A test may
  /// put any other number in its place, and the sample must still be a valid call.
  std::int64_t extent(const Range& range) { return choose_(draw_extent(range)); }

  /// Leading dimensions for extent(rows) rows. A large sample has one, and a small one from none to three.
  Extents leading(const Range& rows);

  /// Describes a dense array with the leading dimensions and then the others. It has no memory yet.
  static Array array(Type type, Extents leading, const Extents& others = {});

 private:
  std::int64_t draw_extent(const Range& range);

  std::uint64_t seed_;
  SampleSize size_;
  ChooseExtent choose_;
  std::int64_t drawn_ = 0;
};

}  // namespace kachel::detail::op
