// Graph captures and their timing, on the thread's current device. `Api` is cuda::Api or hip::Api, whose results bring
// their own check().
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/interrupt.hpp"
#include "runtime/gpu_handles.hpp"
#include "runtime/target.hpp"

namespace kachel::detail::gpu {

/// While any thread captures a graph, a call that a replay would not repeat, such as an allocation, fails the capture.
/// Within this scope it is let through.
template <class Api>
class RelaxedCaptureScope {
 public:
  explicit RelaxedCaptureScope(const Api& api) : api_(api) { api_.exchange_capture_mode(&other_mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { api_.exchange_capture_mode(&other_mode_); }

 private:
  const Api& api_;
  CaptureMode other_mode_ = CaptureMode::relaxed;
};

/// `action` completes "this call has to".
inline void refuse_during_capture(Target& target, Stream stream, std::string_view action) {
  if (!target.is_capturing(stream)) return;
  throw BadCall("this call has to " + std::string(action) +
                " and wait for it, but its stream is capturing a graph. Make the call before the capture.");
}

/// A handle with the function that destroys it.
template <class Object, class Result>
auto owned(Object* handle, Result (*destroy)(Object*)) {
  return std::unique_ptr<Object, Result (*)(Object*)>(handle, destroy);
}

/// It does not wait for the default stream, nor that for it.
template <class Api>
auto make_stream(const Api& api) {
  Stream stream = nullptr;
  check(api.create_stream(&stream, kNonBlockingStream), "create a stream");
  return owned(stream, api.destroy_stream);
}

template <class Api>
auto make_event(const Api& api) {
  Event event = nullptr;
  check(api.create_event(&event, 0), "create an event");
  return owned(event, api.destroy_event);
}

/// The capture ends even if `enqueue` throws.
template <class Api>
auto record(const Api& api, Stream stream, const std::function<void(Stream)>& enqueue) {
  Graph graph = nullptr;
  check(api.begin_capture(stream, CaptureMode::per_thread), "begin a graph capture");
  try {
    enqueue(stream);
  } catch (...) {
    const auto result = api.end_capture(stream, &graph);
    if (result == decltype(result)::success) api.destroy_graph(graph);
    throw;
  }
  check(api.end_capture(stream, &graph), "end a graph capture");
  return owned(graph, api.destroy_graph);
}

template <class Api>
double median_replay_seconds(const Api& api, GraphExec graph, Stream stream, Replays replays) {
  std::vector<decltype(make_event(api))> marks;
  marks.reserve(replays.timed + 1);
  for (int i = 0; i <= replays.timed; ++i) marks.push_back(make_event(api));

  // All replays are queued before any is awaited, so that the GPU does not wait for the host between two marks.
  for (int i = -replays.warm_up; i < replays.timed; ++i) {
    if (i >= 0) check(api.record_event(marks[i].get(), stream), "record an event");
    check(api.launch_graph(graph, stream), "replay a graph");
  }
  check(api.record_event(marks.back().get(), stream), "record an event");
  check(api.synchronize_stream(stream), "finish a graph's replays");

  std::vector<float> milliseconds(replays.timed);
  for (int i = 0; i < replays.timed; ++i) {
    check(api.elapsed_milliseconds(&milliseconds[i], marks[i].get(), marks[i + 1].get()), "time a replay");
  }
  std::ranges::sort(milliseconds);
  return 1e-3 * milliseconds[replays.timed / 2];
}

/// As Target::time_graph.
template <class Api>
double time_graph(const Api& api, const std::function<void(Stream)>& enqueue, Replays replays) {
  check_interrupt();
  const auto stream = make_stream(api);
  const auto graph = record(api, stream.get(), enqueue);
  GraphExec instance = nullptr;
  check(api.instantiate_graph(&instance, graph.get(), 0), "instantiate a graph");
  const auto executable = owned(instance, api.destroy_graph_exec);
  return median_replay_seconds(api, executable.get(), stream.get(), replays);
}

}  // namespace kachel::detail::gpu
