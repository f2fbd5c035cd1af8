#include "ops/pool/launch.hpp"

#include <bit>
#include <numeric>

namespace kachel::detail::op {

KACHEL_VALUE_NAMES(WindowOp, "max", "mean", "sum", "absmax", "im2col")
KACHEL_FIELDS(WindowConfig, KACHEL_FACT(op), KACHEL_FACT(type), KACHEL_FACT(indices), KACHEL_FACT(deep),
              KACHEL_FACT(vectors), KACHEL_FACT(dense_rows), KACHEL_FACT(in_strips), KACHEL_CHOICE(channels),
              KACHEL_CHOICE(pixels), KACHEL_CHOICE(rows), KACHEL_CHOICE(cols), KACHEL_FACT(one_patch),
              KACHEL_LAUNCH_CHOICE(strip), KACHEL_CHOICE(threads))

namespace {

/// A patch takes at most so many registers, and has at most so many taps.
constexpr int kPatchRegisters = 36;
constexpr int kPatchTaps = 16;
constexpr int kLongestStrip = 4;

struct WindowKernels {
  /// Its channels and pixels are multiples of all that a thread can have. Its rows and columns are the window's.
  using Problem = WindowConfig;
  using Config = WindowConfig;
  static constexpr std::string_view kName = "window";
  static constexpr bool kKeepsBatchInvariance = true;

  /// A patch is whole rows or a part of one, so every config takes the taps in the same order.
  static Config with_patch(Config c) {
    const int each_tap = c.pixels * (c.vectors ? ceil_div(c.channels * bytes_of(c.type), 4) : c.channels);
    const int taps = std::min(kPatchRegisters / each_tap, kPatchTaps);
    const int cols = ceil_div<int>(c.cols, ceil_div<int>(c.cols, taps));
    const int rows = cols < c.cols ? 1 : ceil_div<int>(c.rows, ceil_div<int>(c.rows, taps / cols));
    c.one_patch = rows == c.rows && cols == c.cols;
    c.rows = static_cast<u8>(rows);
    c.cols = static_cast<u8>(cols);
    return c;
  }

  static std::vector<Config> candidates(const Problem& problem, const Hardware& /*hardware*/) {
    std::vector<Config> configs;
    // With one pixel a warp loads the fewest lines, which counts unless its stores end inside sectors.
    const int first_bytes =
        problem.vectors && problem.pixels * bytes_of(problem.type) == 16 ? bytes_of(problem.type) : 4;
    for (const int threads : {128, 256}) {
      for (const int pixel_bytes : {first_bytes, 4, 8, 16, 2, 1}) {
        for (const u8 channels : {16, 8, 4, 3, 2, 1}) {
          Config c = problem;
          c.threads = threads;
          c.channels = channels;
          c.pixels = static_cast<u8>(pixel_bytes / bytes_of(c.type));
          const bool suits = c.vectors ? channels == problem.channels && c.pixels <= 4 : channels * c.pixels <= 8;
          if (!suits || c.pixels == 0 || problem.pixels % c.pixels != 0 || problem.channels % channels != 0) continue;
          c = with_patch(c);
          if (std::ranges::count(configs, key_of(c), key_of<Config>) == 0) configs.push_back(c);
        }
      }
    }
    if (!problem.in_strips) return configs;
    for (Config c : std::vector(configs)) {
      for (c.strip = 1; c.strip <= 2 * kLongestStrip; c.strip *= 2) configs.push_back(c);
    }
    return configs;
  }

  static KernelSource source(const Config& config) {
    std::string instance = "WindowKernel<chosen()";
    for (int pixel = 0; pixel < config.pixels; ++pixel) instance += fmt::format(", {}", pixel);
    return kernel_source({config.op == WindowOp::im2col ? "im2col" : "pool", "ops/pool/kernel.hpp", instance + ">"},
                         config);
  }
};

/// The strides of dimensions of one element are 0, so that they limit no vector.
Images images_of(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  const Extents strides = broadcast_strides(*tensor, tensor->rank(), tensor->rank());
  const int bytes = bytes_of(tensor->type);
  Images images{static_cast<char*>(tensor->data), strides[0] * bytes, strides[1] * bytes};
  for (std::size_t dim = 2; dim < tensor->rank(); ++dim)
    images.strides[dim + 3 - tensor->rank()] = strides[dim] * bytes;
  return images;
}

/// Returns how many elements, of up to 16 bytes, a vector can have if it starts at any sum of such strides.
int aligned_elements(const Images& images, int bytes, std::initializer_list<std::int64_t> strides) {
  auto bits = std::bit_cast<std::int64_t>(images.data) | images.image_stride | 16;
  for (const std::int64_t stride : strides) bits |= stride;
  return static_cast<int>(bits & -bits) / bytes;
}

int channels_in_vectors(const Images& images, int bytes) {
  if (images.channel_stride != bytes) return 1;
  return aligned_elements(images, bytes, {images.strides[0], images.strides[1], images.strides[2]});
}

WindowConfig problem_of(const WindowCall& call, const WindowArguments& a, std::int64_t channels, std::int64_t pixels) {
  const int bytes = bytes_of(call.x.type);
  const bool pools = call.op != WindowOp::im2col;
  auto vector = std::gcd<std::int64_t>(channels, channels_in_vectors(a.x, bytes));
  if (pools) vector = std::gcd(vector, channels_in_vectors(a.out, bytes));
  if (const int most = channels_in_vectors(a.indices, 4); call.indices != nullptr && most < 4) {
    vector = std::gcd(vector, most);
  }
  const bool is_flat = !pools && call.out.strides.back() == 1;
  const int run = is_flat ? aligned_elements(a.out, bytes, {a.out.channel_stride, a.tap_stride}) : 1;
  const bool channels_fastest = pools && is_channels_last(call.x);
  // A thread then finds most of a window's rows in the L1. Indices leave no registers for that.
  const bool in_strips =
      pools && call.indices == nullptr && a.axes[1].size / 2 >= a.axes[1].stride && a.axes[1].dilation == 1;
  // Beyond this the size no longer matters to a patch.
  const auto capped = [](int size) { return static_cast<u8>(std::min(size, 4 * kPatchTaps)); };
  return {.op = call.op,
          .type = pools ? call.x.type : type_of_size(bytes),
          .indices = call.indices != nullptr,
          .deep = call.slides.size() == 3,
          .vectors = vector > 1,
          .dense_rows = a.x.strides[2] == bytes && a.axes[2].dilation == 1,
          .in_strips = in_strips,
          .channels = static_cast<u8>(vector > 1                         ? vector
                                      : channels_fastest && channels > 4 ? 1
                                                                         : std::gcd(channels, pools ? 12 : 24)),
          .pixels = static_cast<u8>(std::gcd(pixels, run)),
          .rows = capped(a.axes[1].size),
          .cols = capped(a.axes[2].size)};
}

int best_strip(std::int64_t items, const Hardware& hardware) {
  constexpr int kThreadsToFillAnSm = 4096;
  return static_cast<int>(std::clamp<std::int64_t>(items / kThreadsToFillAnSm / hardware.sm_count, 1, kLongestStrip));
}

/// Returns how many threads in a row should have neighbouring pixels.
int most_neighbours(const WindowArguments& a, const WindowCall& call) {
  constexpr int kSectorBytes = 32;
  constexpr int kStoredTogether = 64;
  if (!is_channels_last(call.x)) return a.pixel_groups;
  if (call.op != WindowOp::im2col) return 1;
  // im2col stores along the pixels, so it is a block's warps that share the lines of x. But runs that end inside
  // sectors cost more than that saves.
  return a.tap_stride % kSectorBytes == 0 ? kStoredTogether : a.pixel_groups;
}

/// Sets the digits that number the pixels of a strip's top.
void share_out_pixels(WindowArguments& a, const WindowCall& call, int groups) {
  a.height = a.axes[1].pixels.value;
  a.axes[1].pixels = Divisor::of(ceil_div(a.height, a.strip));
  a.pixel_groups = a.strip == 1 ? groups : groups / a.height * a.axes[1].pixels.value;
  a.neighbours = Divisor::of(std::min(a.pixel_groups, most_neighbours(a, call)));
  a.pixel_runs = Divisor::of(ceil_div(a.pixel_groups, a.neighbours.value));
}

}  // namespace

void launch_windows(Launcher& launcher, const WindowCall& call) {
  WindowArguments a{images_of(&call.x), images_of(&call.out), images_of(call.indices),
                    call.tap_stride * bytes_of(call.x.type)};
  const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
  std::ranges::transform(call.slides, a.axes + 3 - call.slides.size(), [&](const Slide& s) {
    return WindowAxis{narrow(s.extent),
                      narrow(s.size),
                      narrow(s.stride),
                      narrow(s.dilation),
                      narrow(s.before),
                      narrow(call.counts_padding ? -s.before : 0),
                      narrow(s.extent + (call.counts_padding ? s.before + s.after : 0)),
                      Divisor::of(narrow(s.windows()))};
  });
  Walks others{{call.x.shape[0], {a.x.image_stride, a.out.image_stride, a.indices.image_stride}}};
  Walk channels{call.x.shape[1], {a.x.channel_stride, a.out.channel_stride, a.indices.channel_stride}};
  // Where the images go on from the channels, a few channels still fill a thread.
  if (channels.extent == 1) std::swap(channels, others[0]);
  if (!is_channels_last(call.x)) channels = absorb(channels, others);
  const Walk images = take_longest(others);
  for (std::size_t i = 0; Images* each : {&a.x, &a.out, &a.indices}) {
    each->image_stride = images.strides[i];
    each->channel_stride = channels.strides[i++];
  }
  const std::int64_t pixels = count_elements(each_of(call.slides, &Slide::windows));
  const auto& plan = launcher.plan<WindowKernels>(problem_of(call, a, channels.extent, pixels));
  const WindowConfig& config = plan.config();
  a.channel_groups = Divisor::of(narrow(channels.extent / config.channels));
  const std::int64_t for_each_pixel = images.extent * a.channel_groups.value;
  if (config.in_strips)
    a.strip = config.strip > 0 ? config.strip : best_strip(for_each_pixel * pixels, launcher.hardware());
  share_out_pixels(a, call, narrow(pixels / config.pixels));
  a.items = for_each_pixel * a.pixel_runs.value * a.neighbours.value;
  launcher.launch(
      plan, {.blocks = ceil_div<std::int64_t>(a.items, config.threads), .threads = config.threads, .overlap = true}, a);
}

}  // namespace kachel::detail::op
