// Times the tutorial's last kernel beside kachel::linear. Under nvcc a file may call the CUDA runtime as any other.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <type_traits>

#include "kachel/kachel.hpp"
#include "support.hpp"

namespace tutorial {

/// Puts out = residual + silu(x * weight^T) on the stream, for a weight that it holds.
using Layer = std::function<void(const Array& x, const Array& residual, const Array& out, kachel::Stream stream)>;
using MakeLayer = Layer (*)(const Array& weight);

inline void check_layer(const Array& out, const std::function<double(int, int)>& sums, const Array& residual) {
  const Values added = residual.download();
  check(out, [&](int row, int col) { return added(row, col) + silu(sums(row, col)); }, kAsBf16Rounds);
}

inline bool asks_for_time(int argc, char** argv) {
  if (argc > 2 || (argc == 2 && std::string_view(argv[1]) != "--time")) {
    throw kachel::BadCall(std::string("'") + argv[argc - 1] + "' is not an option here. The only one is --time.");
  }
  return argc == 2;
}

#if defined(__CUDACC__)

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw kachel::Error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

template <class Handle, class Create>
Owned<Handle> make_owned(const Create& create, cudaError_t (*destroy)(Handle)) {
  Handle handle = nullptr;
  check_cuda(create(&handle));
  return {handle, destroy};
}

/// Holds a graph of launches, and the times of its replays.
class Entrant {
 public:
  explicit Entrant(const std::function<void(kachel::Stream)>& enqueue) {
    check_cuda(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeGlobal));
    enqueue(stream_.get());
    const auto graph =
        make_owned([&](cudaGraph_t* to) { return cudaStreamEndCapture(stream_.get(), to); }, cudaGraphDestroy);
    graph_ = make_owned([&](cudaGraphExec_t* to) { return cudaGraphInstantiateWithFlags(to, graph.get(), 0); },
                        cudaGraphExecDestroy);
  }

  void time_round() {
    constexpr int kReplays = 5;
    const auto create = [](cudaEvent_t* to) { return cudaEventCreate(to); };
    const auto start = make_owned(create, cudaEventDestroy);
    const auto end = make_owned(create, cudaEventDestroy);
    // The first replay is not timed. While it runs, the host queues the others.
    check_cuda(cudaGraphLaunch(graph_.get(), stream_.get()));
    check_cuda(cudaEventRecord(start.get(), stream_.get()));
    for (int i = 0; i < kReplays; ++i) check_cuda(cudaGraphLaunch(graph_.get(), stream_.get()));
    check_cuda(cudaEventRecord(end.get(), stream_.get()));
    check_cuda(cudaEventSynchronize(end.get()));
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
    microseconds_.push_back(1e3 * milliseconds / kReplays);
  }

  double median_microseconds() {
    std::sort(microseconds_.begin(), microseconds_.end());
    return microseconds_[microseconds_.size() / 2];
  }

 private:
  Owned<cudaStream_t> stream_ = make_owned(cudaStreamCreate, cudaStreamDestroy);
  Owned<cudaGraphExec_t> graph_{nullptr, cudaGraphExecDestroy};
  std::vector<double> microseconds_;
};

inline kachel::Matrix matrix_of(const Array& array) {
  return {array.buffer.data(), kachel::Type::bf16, array.buffer.device(), array.rows, array.cols};
}

inline Values library_sums(const Array& x, const kachel::PackedWeight& weight, int n) {
  Values sums{n, std::vector<float>(static_cast<std::size_t>(x.rows) * n)};
  const kachel::Buffer buffer(x.buffer.device(), sums.all.size() * sizeof(float));
  kachel::linear(matrix_of(x), weight, {buffer.data(), kachel::Type::fp32, buffer.device(), x.rows, n});
  buffer.download(sums.all.data(), buffer.bytes());
  return sums;
}

/// Returns the layer's speed as a share of the library's.
inline double race(MakeLayer make_layer, int m, int n, int k) {
  constexpr int kRounds = 21;
  const Array x = random_array(m, k), weight = random_array(n, k), residual = random_array(m, n);
  const Array own_out{m, n}, library_out{m, n};
  // With fewer copies, launches would find their weight in the L2.
  const std::size_t copies = std::max<std::size_t>(8, kachel::ceil_div(std::size_t{256} << 20, weight.buffer.bytes()));
  std::vector<Layer> layers;
  std::vector<kachel::PackedWeight> packed;
  while (layers.size() < copies) {
    layers.push_back(make_layer(weight));
    packed.push_back(kachel::pack(matrix_of(weight), kachel::Format::bf16));
  }
  const Values sums = library_sums(x, packed.front(), n);

  Entrant own([&](kachel::Stream stream) {
    for (const Layer& layer : layers) layer(x, residual, own_out, stream);
  });
  Entrant library([&](kachel::Stream stream) {
    for (const auto& copy : packed) kachel::linear(matrix_of(x), copy, matrix_of(library_out), {.stream = stream});
  });
  std::array entrants{&own, &library};
  std::minstd_rand random;
  for (int round = 0; round < kRounds; ++round) {
    std::shuffle(entrants.begin(), entrants.end(), random);
    for (Entrant* entrant : entrants) entrant->time_round();
  }
  check_layer(own_out, sums, residual);
  check(library_out, sums, kAsBf16Rounds);

  const double own_time = own.median_microseconds() / copies;
  const double library_time = library.median_microseconds() / copies;
  std::printf("%6d %6d %12.1f %12.1f %6.2f\n", n, k, own_time, library_time, library_time / own_time);
  return library_time / own_time;
}

inline void time_beside_library(MakeLayer make_layer) {
  constexpr int kTokens = 16;
  constexpr kachel::Coord kLlama3Layers[] = {{6144, 4096},  {4096, 4096},  {28672, 4096},
                                             {4096, 14336}, {10240, 8192}, {8192, 28672}};
  std::printf("%6s %6s %12s %12s %6s\n", "N", "K", "tutorial us", "library us", "speed");
  double product = 1;
  for (const kachel::Coord& shape : kLlama3Layers) product *= race(make_layer, kTokens, shape.row, shape.col);
  std::printf("At M=%d the geometric mean is %.2f of the library's speed.\n", kTokens,
              std::pow(product, 1.0 / std::size(kLlama3Layers)));
}

#else

inline void time_beside_library(MakeLayer /*make_layer*/) {
  throw kachel::BadCall("--time needs the build for a GPU: a simulator's speed means nothing.");
}

#endif

}  // namespace tutorial
