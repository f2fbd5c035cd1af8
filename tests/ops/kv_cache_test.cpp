// The C++ calls of rope, append_kv, merge_attention and a step of decoding. tests/python has their values.
#include "kachel/host/kv_cache.hpp"

#include <gmock/gmock.h>

#include <cmath>

#include "kachel/core/number.hpp"
#include "kachel/kachel.hpp"

namespace kachel::detail::test {
namespace {

using testing::ElementsAre;
using testing::FloatEq;

template <class Element>
Tensor view_of(std::vector<Element>& values, Type type, const Extents& shape) {
  return {values.data(), type, Device::cpu(), shape};
}

TEST(KvCache, RopeTakesItsOptions) {
  std::vector<float> x{1, 2, 3, 4};
  std::vector<float> cos{1, 1, 0, -1};
  std::vector<float> sin{0, 0, 1, 0};
  std::vector<int> positions{1};
  const Tensor head = view_of(x, Type::fp32, {1, 1, 4});
  rope(head, view_of(cos, Type::fp32, {2, 2}), view_of(sin, Type::fp32, {2, 2}), head,
       {.positions = view_of(positions, Type::int32, {1}), .interleaved = true});
  EXPECT_THAT(x, ElementsAre(-2, 1, -3, -4));
}

TEST(KvCache, AppendKvTakesItsOptions) {
  std::vector<u16> k{static_cast<u16>(encode(Type::bf16, 8))};
  std::vector<u16> v{static_cast<u16>(encode(Type::bf16, -6))};
  std::vector<u8> k_cache(2);
  std::vector<u8> v_cache(2);
  std::vector<int> slots{1};
  std::vector<float> k_scale{4};
  std::vector<float> v_scale{2};
  append_kv(view_of(k, Type::bf16, {1, 1, 1}), view_of(v, Type::bf16, {1, 1, 1}),
            view_of(k_cache, Type::fp8, {2, 1, 1, 1}), view_of(v_cache, Type::fp8, {2, 1, 1, 1}),
            view_of(slots, Type::int32, {1}),
            {.k_scale = view_of(k_scale, Type::fp32, {}), .v_scale = view_of(v_scale, Type::fp32, {1})});
  EXPECT_THAT(k_cache, ElementsAre(0, encode(Type::fp8, 2)));
  EXPECT_THAT(v_cache, ElementsAre(0, encode(Type::fp8, -3)));
}

TEST(KvCache, MergeAttentionTakesItsOptions) {
  std::vector<float> outs{2, 4};
  std::vector<float> lses{1, 1};
  std::vector<float> out(1);
  std::vector<float> lse(1);
  merge_attention({view_of(outs, Type::fp32, {2, 1, 1, 1})}, {view_of(lses, Type::fp32, {2, 1, 1})},
                  view_of(out, Type::fp32, {1, 1, 1}), view_of(lse, Type::fp32, {1, 1}), {.stacked = true});
  EXPECT_THAT(out, ElementsAre(3));
  EXPECT_THAT(lse, ElementsAre(FloatEq(1 + std::log(2.0F))));
}

TEST(KvCache, DecodingTakesAWeightToPrefetch) {
  const auto bf16 = [](float value) { return static_cast<u16>(encode(Type::bf16, value)); };
  std::vector<u16> q{bf16(0)};
  std::vector<u16> keys_and_values{bf16(2), bf16(4)};
  std::vector<u16> out(1);
  const std::vector<u16> values(std::size_t{16} * 128, bf16(1));
  const PackedWeight next = pack({values.data(), Type::bf16, Device::cpu(), 16, 128}, Format::bf16);
  const Tensor cache = view_of(keys_and_values, Type::bf16, {1, 2, 1, 1});
  attention(view_of(q, Type::bf16, {1, 1, 1, 1}), cache, cache, view_of(out, Type::bf16, {1, 1, 1, 1}),
            {.prefetch = &next});
  EXPECT_THAT(out, ElementsAre(bf16(3)));
}

}  // namespace
}  // namespace kachel::detail::test
