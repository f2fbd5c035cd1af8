#include "support/matrix.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace kachel::detail::test {
namespace {

constexpr std::int64_t kMargin = 256;

Matrix lay_out(const Target& target, Type type, std::int64_t rows, std::int64_t cols, const Placement& p) {
  Matrix view{nullptr, type, target.device(), rows, cols, cols * p.spacing + p.row_gap, p.spacing};
  if (p.column_major) {
    view.row_stride = p.spacing;
    view.col_stride = rows * p.spacing + p.row_gap;
  }
  if (p.backwards) view.row_stride = -view.row_stride;
  return view;
}

}  // namespace

PoisonedMatrix::PoisonedMatrix(Target& target, Type type, std::int64_t rows, std::int64_t cols, Placement placement)
    : view_(lay_out(target, type, rows, cols, placement)),
      first_(kMargin + placement.offset + (placement.backwards ? rows * -view_.row_stride : 0)),
      buffer_(target, (2 * kMargin + placement.offset + rows * std::abs(view_.row_stride) + cols * view_.col_stride) *
                          bits_of(type) / 8) {
  view_.data = buffer_.data() + first_ * bits_of(type) / 8;
}

PoisonedMatrix::PoisonedMatrix(Target& target, Type type, std::int64_t rows, std::int64_t cols,
                               const std::vector<float>& values, Placement placement)
    : PoisonedMatrix(target, type, rows, cols, placement) {
  std::vector<std::uint8_t> bytes(buffer_.size(), 0xff);
  for (std::int64_t i = 0; i < rows * cols; ++i) {
    const u32 code = encode(type, values.at(i));
    std::memcpy(&bytes.at(byte_of(i)), &code, bits_of(type) / 8);
  }
  buffer_.upload(bytes);
}

std::size_t PoisonedMatrix::byte_of(std::int64_t index) const {
  const std::int64_t element = first_ + index / view_.cols * view_.row_stride + index % view_.cols * view_.col_stride;
  return element * bits_of(view_.type) / 8;
}

ConstVector PoisonedMatrix::as_vector() const {
  return {view_.data, view_.type, view_.device, view_.cols, view_.col_stride};
}

std::vector<float> PoisonedMatrix::values() const {
  const std::vector<std::uint8_t> bytes = buffer_.download();
  std::vector<float> result(view_.rows * view_.cols);
  for (std::int64_t i = 0; i < std::ssize(result); ++i) {
    u32 code = 0;
    std::memcpy(&code, &bytes.at(byte_of(i)), bits_of(view_.type) / 8);
    result[i] = decode(view_.type, code);
  }
  return result;
}

bool PoisonedMatrix::surroundings_intact() const {
  std::vector<std::uint8_t> bytes = buffer_.download();
  for (std::int64_t i = 0; i < view_.rows * view_.cols; ++i) {
    std::memset(&bytes.at(byte_of(i)), 0xff, bits_of(view_.type) / 8);
  }
  return std::ranges::all_of(bytes, [](std::uint8_t byte) { return byte == 0xff; });
}

std::string describe(const Placement& p) {
  return fmt::format("(+{} gap {} spacing {}{}{})", p.offset, p.row_gap, p.spacing,
                     p.column_major ? " column-major" : "", p.backwards ? " backwards" : "");
}

float rounded(Type type, double value) { return decode(type, encode(type, static_cast<float>(value))); }

std::vector<float> make_values(std::int64_t count, Type type, Data data, std::mt19937& random) {
  std::normal_distribution<float> normal(0, type == Type::int8 ? 50 : 1);
  std::uniform_int_distribution<int> small(-3, 3);
  std::vector<float> values(count);
  for (float& value : values)
    value = data == Data::exact ? static_cast<float>(small(random)) : rounded(type, normal(random));
  return values;
}

bool is_thorough(const Target& target) { return test_all() || target.device() != Device::cpu(); }

bool is_sampled(const Target& target, std::size_t number, std::size_t one_in) {
  return is_thorough(target) || std::mt19937(number + test_seed())() % one_in == 0;
}

std::vector<Target*> hopper_targets() {
  std::vector<Target*> targets = test_targets();
  std::erase_if(targets, [](const Target* target) { return target->hardware().arch != Arch::sm90; });
  return targets;
}

std::size_t number_of_this_test() {
  const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
  return test_seed() + std::accumulate(name.begin(), name.end(), std::size_t{0},
                                       [](std::size_t sum, char c) { return 31 * sum + c; });
}

std::vector<Target*> gemm_targets(std::size_t amd_in_one_of) {
  std::vector<Target*> targets = test_targets();
  std::size_t number = number_of_this_test();
  for (Target* target : amd_targets()) {
    const bool wanted = number++ % amd_in_one_of == 0 || test_all();
    if (wanted && std::ranges::find(targets, target) == targets.end()) targets.push_back(target);
  }
  return targets;
}

std::vector<Target*> main_targets(std::size_t amd_in_one_of) {
  std::vector<Target*> targets = gemm_targets(amd_in_one_of);
  if (targets.size() > 1) std::erase_if(targets, [](const Target* target) { return target->name() == "sim:sm80"; });
  return targets;
}

}  // namespace kachel::detail::test
