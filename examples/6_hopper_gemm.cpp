// Launches step 6, whose kernel has a file of its own so that Python can take it too.
#include "6_hopper_gemm.hpp"

#include "support.hpp"

int main() {
  return tutorial::run_step([] {
    const auto a = tutorial::random_array(150, 328);
    const auto b = tutorial::random_array(280, 328);
    const tutorial::Array c{a.rows, b.rows};
    // Three blocks share the four tiles. For speed, ask for a block a tile and set `persistent`.
    launch<HopperGemm>(kernel_device(), {.blocks = 3}, {a.argument(), b.argument(), c.argument()});
    check(c, product(a, b), tutorial::kAsBf16Rounds);
  });
}
