// What kachel compile --json tells another loader. The loader here runs the simulator's build of the same kernel.
#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/command.hpp"
#include "ops/gemm/config_text.hpp"
#include "ops/gemm/matmul.hpp"

namespace kachel::detail::test {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;

/// Knows of the kernel only what the description says.
class Loader {
 public:
  explicit Loader(Json description) : description_(std::move(description)) {
    for (const Json& buffer : description_.at("buffers")) {
      buffers_[buffer.at("role")].resize(buffer.at("bytes").get<std::size_t>() / sizeof(float));
    }
  }

  std::vector<float>& buffer(const std::string& role) { return buffers_.at(role); }

  void run(const Kernel& kernel) {
    std::vector<TensorMap> aligned(description_.at("arguments").at("bytes").get<std::size_t>() / sizeof(TensorMap) + 1);
    char* arguments = reinterpret_cast<char*>(aligned.data());
    std::vector<Region> regions;
    regions.reserve(buffers_.size());
    for (auto& [role, values] : buffers_) regions.push_back({values.data(), values.size() * sizeof(float), true});
    for (const Json& field : description_.at("arguments").at("fields")) set(arguments, field);
    for (const Json& launch : description_.at("launches")) {
      for (const Json& field : launch.at("changed_fields")) set(arguments, field);
      kernel.launch({.blocks = launch.at("grid").at(0),
                     .threads = launch.at("block").at(0),
                     .cluster = launch.at("cluster").at(0),
                     .shared_bytes = launch.at("shared_bytes"),
                     .arguments = arguments,
                     .regions = regions});
    }
  }

 private:
  void set(char* arguments, const Json& field) {
    const auto put = [&](auto bits) { std::memcpy(arguments + field.at("offset").get<int>(), &bits, sizeof bits); };
    const Json& value = field.at("value");
    const std::string type = field.at("type");
    if (type == "u8") return put(value.get<std::uint8_t>());
    if (type == "i32") return put(value.get<std::int32_t>());
    if (type == "i64") return put(value.get<std::int64_t>());
    if (type == "f32") return put(value.get<float>());
    ASSERT_EQ(type, "pointer");
    put(reinterpret_cast<std::uintptr_t>(buffer(value.at("buffer")).data()) + value.at("offset").get<std::size_t>());
  }

  Json description_;
  std::map<std::string, std::vector<float>> buffers_;
};

class Description : public CommandTest {
 protected:
  bool has_hip_compiler() const { return succeed("info --json").at("/hip_compiler/problem") == "null"; }

  Json describe(const std::string& flags) const { return Json::parse(succeed("compile --json " + flags).out); }

  static Json value_of(const Json& description, const std::string& name) {
    for (const Json& field : description.at("arguments").at("fields")) {
      if (field.at("name") == name) return field.at("value");
    }
    return nullptr;
  }
};

TEST_F(Description, IsEnoughToRunBothLaunchesOfAKernel) {
  if (!has_hip_compiler()) GTEST_SKIP() << "there is no clang for AMD's GPUs";
  constexpr int kM = 5;
  constexpr int kN = 24;
  constexpr int kK = 136;
  const Json description = describe(
      "-m 5 -n 24 -k 136 --a fp32 --layout rrr --alpha 2 --bias --arch gfx950 --set unstable.stream_k=1,split_k=2");
  ASSERT_EQ(description.at("launches").size(), 2);
  Loader loader(description);
  std::vector<float>& a = loader.buffer("a");
  std::vector<float>& b = loader.buffer("b");
  std::vector<float>& c = loader.buffer("c");
  std::vector<float>& bias = loader.buffer("bias");
  for (std::vector<float>* input : {&a, &b, &bias}) {
    for (std::size_t i = 0; i < input->size(); ++i) (*input)[i] = static_cast<float>(i * i % 7) - 3;
  }

  Target& simulator = find_target("sim:gfx950");
  std::vector<float>& scratch = loader.buffer("workspace");
  const MatmulOptions options{.config = description.at("plan").at("config"),
                              .workspace = scratch.data(),
                              .workspace_bytes = scratch.size() * sizeof(float)};
  const auto matrix = [](std::vector<float>& values, int rows, int cols) {
    return Matrix{values.data(), Type::fp32, Device::cpu(), rows, cols};
  };
  const Config config =
      plan_matmul(matrix(a, kM, kK), matrix(b, kK, kN), matrix(c, kM, kN), options, simulator.hardware()).config;
  loader.run(simulator.kernel(gemm_source(config)));

  std::vector<float> expected(c.size());
  for (int i = 0; i < kM * kN; ++i) {
    expected.at(i) = bias.at(i % kN);
    for (int k = 0; k < kK; ++k) expected.at(i) += 2 * a.at(i / kN * kK + k) * b.at(k * kN + i % kN);
  }
  EXPECT_EQ(c, expected);
}

TEST_F(Description, PlacesThePartsOfAPackedWeightAndPlansAsGemmDoes) {
  if (!has_hip_compiler()) GTEST_SKIP() << "there is no clang for AMD's GPUs";
  const std::string problem = "-m 5 -n 40 -k 256 --b int4 --preshuffle";
  const Json description = describe(problem + " --arch gfx1201 -o " + scratch("gemm.hsaco").string());
  EXPECT_THAT(read_file(scratch("gemm.hsaco")).value_or(""), HasSubstr("amdhsa--gfx1201"));
  EXPECT_GT(description.at("kernel").at("registers"), 0);
  EXPECT_EQ(value_of(description, "codes.data").at("buffer"), "packed_b");
  EXPECT_GE(value_of(description, "scales.data").at("offset"), 40 * 256 / 2);
  EXPECT_EQ(value_of(description, "bias.data"), nullptr);
  EXPECT_EQ(description.at("plan").dump(), succeed("gemm --json --verify --target sim:gfx1201 " + problem).at("/plan"));
}

TEST_F(Description, GivesTensorMapsAndPaddedInputs) {
  if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC";
  const Json description = describe("-m 1024 -n 1024 -k 1001 --arch sm_90a");
  const Json map = value_of(description, "a.map");
  EXPECT_THAT(map.at("buffer").get<std::string>(), testing::StartsWith("padded_"));
  EXPECT_EQ(map.at("extents"), Json({1008, 1024, 1}));
  EXPECT_EQ(map.at("stride_bytes").at(0), 2 * value_of(description, "a.row_stride").get<int>());
}

}  // namespace
}  // namespace kachel::detail::test
