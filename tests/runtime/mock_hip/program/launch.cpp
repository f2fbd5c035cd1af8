// A user's program that kachel_add_kernels builds for a gfx1201. Its argument is the mock of HIP's runtime, whose GPU 1
// is one, and which finds a kernel only if the code object has its symbol.
#include "kachel/host/launch.hpp"

#include <dlfcn.h>

#include <cstdio>

#include "../library/mock.hpp"
#include "kachel/tile/arguments.hpp"

using namespace kachel;

namespace {

template <Type T, Coord Shape, class Tag = void>
struct Clear {
  struct Arguments {
    OutArray<T> out;
  };
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kSharedBytes = 512;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Distribution kRuns = coalesced(Shape, 1, kThreads);
    store_tile(make_window<kRuns>(arguments.out.view()), Tile<T, kRuns>{});
  }
};

void expect(bool holds, const char* what) {
  if (!holds) throw Error(what);
}

}  // namespace

struct Plain : Clear<Type::fp32, Coord{8, 32}> {};

static void launch_and_check(const detail::test::MockHip& mock) {
  const Device radeon = kernel_device(1);
  const Buffer buffer(radeon, 1024);
  const auto out = array_argument({buffer.data(), Type::fp32, radeon, {8, 32}});
  int stream = 0;
  launch<Plain>(radeon, {.blocks = 1000, .stream = &stream, .persistent = true}, {out});
  expect(mock.launch.sizes == std::array<unsigned, 7>{2 * 28, 1, 1, 4 * 32, 1, 1, 512}, "the sizes are wrong");
  expect(mock.launch.device == 1 && mock.launch.stream == &stream && mock.device == 0, "the device is wrong");

  const char* const loaded = mock.code_object;
  launch<Plain>(radeon, {}, {out});
  expect(mock.code_object == loaded, "the code object was loaded again");
  // This one's symbol has an unnamed namespace, a class as a template argument, and back-references.
  launch<Clear<Type::fp32, Coord{4, 32}, Coord>>(radeon, {.blocks = 7}, {out});
  expect(mock.launch.sizes[0] == 7, "the template was not launched");

  try {
    launch<Plain>(kernel_device(0), {}, {out});
  } catch (const Unavailable& other_gpu) {
    return expect(std::string_view(other_gpu.what()).ends_with("Build it FOR gfx942"), other_gpu.what());
  }
  throw Error("a gfx942 took the code object");
}

int main(int /*argc*/, char** argv) {
  void* const library = dlopen(argv[1], RTLD_NOW);
  if (library == nullptr) return 1;
  try {
    launch_and_check(*reinterpret_cast<decltype(&kachel_mock_hip)>(dlsym(library, "kachel_mock_hip"))());
    return 0;
  } catch (const std::exception& error) {
    std::puts(error.what());
    return 1;
  }
}
