// grouped_matmul.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "harness.hpp"
#include "kachel/core/instruction.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail::test {
namespace {

/// Small integers, so that fp16 holds each result exactly. b is [K, N], and column-major unless `b_by_rows`.
class Member {
 public:
  Member(Target& target, Shape size, bool b_by_rows, std::mt19937& random)
      : a_values_(make_values(std::int64_t{size.m} * size.k, Type::fp16, Data::exact, random)),
        b_values_(make_values(std::int64_t{size.n} * size.k, Type::fp16, Data::exact, random)),
        bias_values_(make_values(size.n, Type::fp32, Data::exact, random)),
        a_(target, Type::fp16, size.m, size.k, a_values_),
        b_transposed_(target, Type::fp16, size.n, size.k, b_values_, {.column_major = b_by_rows}),
        bias_(target, Type::fp32, 1, size.n, bias_values_),
        out_(target, Type::fp16, size.m, size.n) {}

  Group group() const {
    ConstMatrix b = b_transposed_.view();
    std::swap(b.rows, b.cols);
    std::swap(b.row_stride, b.col_stride);
    return {a_.view(), b, out_.view(), bias_.as_vector()};
  }

  void expect_right() const {
    const Matrix& out = out_.view();
    const auto expected = reference_linear(a_values_, b_values_, bias_values_, out.rows, out.cols, a_.view().cols);
    EXPECT_EQ(op::relative_error(out_.values(), expected), 0) << out.rows << " x " << out.cols;
    EXPECT_TRUE(out_.surroundings_intact());
  }

 private:
  std::vector<float> a_values_;
  std::vector<float> b_values_;
  std::vector<float> bias_values_;
  PoisonedMatrix a_;
  PoisonedMatrix b_transposed_;
  PoisonedMatrix bias_;
  PoisonedMatrix out_;
};

void check_groups(Target& target, const std::vector<Shape>& sizes, bool mixed_layouts, const std::string& config) {
  SCOPED_TRACE(config);
  for_each_completion(target, [&] {
    std::mt19937 random(1);
    std::deque<Member> members;
    std::vector<Group> groups;
    groups.reserve(sizes.size());
    for (const Shape size : sizes) {
      groups.push_back(members.emplace_back(target, size, mixed_layouts && groups.size() % 2 == 1, random).group());
    }
    grouped_matmul(groups, {.config = config, .target = target.name()});
    for (const Member& member : members) member.expect_right();
  });
}

TEST(Grouped, MoreGroupsThanOneLaunchHolds) {
  std::mt19937 random(2);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  std::vector<Shape> sizes{{0, 8, 8}, {5, 0, 8}, {5, 8, 0}};
  for (int i = 0; i < 50; ++i) sizes.push_back({1 + below(150), 8 + 8 * below(20), 8 + 8 * below(30)});
  sizes.push_back({0, 16, 16});
  for (Target* target : gemm_targets()) check_groups(*target, sizes, false, "");
  for (Target* target : hopper_targets()) {
    check_groups(*target, sizes, false, "split_k=3,transpose_c=0,unstable.loop=specialised");
    check_groups(*target, sizes, false, "unstable.multicast=2,unstable.store_buffers=2,unstable.loop=specialised");
  }
}

TEST(Grouped, GroupsOfOtherLayoutsAndAlignments) {
  for (Target* target : main_targets()) {
    check_groups(*target, {{9, 64, 64}, {70, 72, 40}, {3, 33, 17}, {1, 128, 8}}, true, "");
  }
}

TEST(Grouped, NoGroupsOrOnlyEmptyOnes) {
  EXPECT_NO_THROW(grouped_matmul({}));
  check_groups(*test_targets().front(), {{0, 8, 8}, {8, 0, 8}}, false, "");
}

TEST(Grouped, OneBadGroupStopsThemAll) {
  std::vector<float> memory(100, 7);
  const auto at = [&](int first) { return Matrix{&memory[first], Type::fp32, Device::cpu(), 2, 2}; };
  const Group good{at(0), at(4), at(8)};
  const auto run = [&](const Group& second, const MatmulOptions& options = {}) {
    return [=] { grouped_matmul(std::vector{good, second}, options); };
  };
  Group misshapen{at(20), at(24), at(28)};
  misshapen.b.rows = 3;
  expect_error<BadCall>(run(misshapen), "list_of_b[1] has shape (3, 2)");
  expect_error<BadCall>(run({at(8), at(24), at(28)}), "out[0] (at", "overlaps list_of_a[1]");
  expect_error<BadCall>(run({at(20), at(24), at(11)}), "out[1] (at", "overlaps out[0]");
  expect_error<BadCall>(run({at(20), at(24), at(28)}, {.config = "persistent=1"}), "persistent is 1");
  expect_error<BadCall>(run({at(20), at(24), at(28)}, {.bias = ConstVector{}}), "its own bias");
  EXPECT_EQ(std::ranges::count(memory, 7), 100);
}

}  // namespace
}  // namespace kachel::detail::test
