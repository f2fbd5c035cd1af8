#include "sim/planted.hpp"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>

namespace kachel::detail::test {
namespace {

using testing::ContainsRegex;

constexpr const char* kMacros = R"(
#define MENDED (a.option[0] == 0)
#define SHARED shared_memory()
#define BARRIER (shared_memory() + 2048)
#define THREAD(thread) if (grid_thread(a) == (thread))
#define SYNC_CLUSTER cluster_arrive(); cluster_wait();
#define INIT(count) if (thread_index() == 0) barrier_init(BARRIER, count); fence_barrier_init(); SYNC_CLUSTER
)";

std::string mark(const Planted& planted, int index) { return fmt::format("// {} {}\n", planted.name, index); }

}  // namespace

Kernels planted_kernels(const std::string& helpers, const std::vector<Planted>& all) {
  Kernels kernels{kMacros + helpers + "namespace kachel {\n", {}, 384};
  for (const Planted& planted : all) {
    kernels.names.push_back("planted_" + planted.name);
    kernels.text += fmt::format("void {}(const Arguments& a) {{\n", kernels.names.back());
    int marks = 0;
    for (const char letter : planted.body)
      kernels.text += letter == '@' ? mark(planted, marks++) : std::string(1, letter);
    kernels.text += "}\n";
  }
  kernels.text += "}\n";
  return kernels;
}

Call planted_call(const std::string& name, int option) {
  const TensorMapSpec rows{.element_bytes = 4, .rank = 2, .extents = {32, 8}, .stride_bytes = {128}, .box = {32, 4}};
  return {.name = name,
          .blocks = 2,
          .threads = 128,
          .cluster = 2,
          .shared_bytes = 4096,
          .options = {option},
          .input = Words(256),
          .output_words = 256,
          .input_map = rows,
          .output_map = rows};
}

void expect_found(const Kernels& kernels, const Planted& planted, int shared_bytes) {
  const auto find = [&](int option, Completion completion) {
    Call call = planted_call("planted_" + planted.name, option);
    call.threads = planted.threads;
    call.cluster = planted.cluster;
    call.shared_bytes = shared_bytes;
    return finding_of(kernels, call, completion);
  };
  for (const Completion completion : {Completion::early, Completion::late}) {
    const auto when_mended = find(0, completion);
    EXPECT_FALSE(when_mended) << when_mended->what();
    const auto finding = find(1, completion);
    ASSERT_TRUE(finding);
    EXPECT_STREQ(name_of(finding->kind()), name_of(planted.kind)) << finding->what();
    EXPECT_THAT(finding->what(), ContainsRegex(planted.message));
    for (int index = 0; index < std::ranges::count(planted.body, '@'); ++index) {
      EXPECT_THAT(finding->what(), ContainsRegex(kernels.line_with(mark(planted, index)) + "($|[^0-9])"));
    }
  }
}

}  // namespace kachel::detail::test
