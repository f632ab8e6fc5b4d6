#include "core/plan.h"

namespace reshard {
namespace {

/// Adds sizes, up to a limit. Broadcast views let a tiny file describe more than int64_t can count.
int64_t grown(int64_t size_bytes, int64_t more_bytes) {
  constexpr int64_t kLargestOutput = int64_t{1} << 60;
  if (more_bytes > kLargestOutput - size_bytes) {
    throw unsupported("the output would be larger than an exabyte");
  }
  return size_bytes + more_bytes;
}

}  // namespace

void Layout::append(std::string bytes) {
  append(Tensor::bytes_of(memory_source(std::move(bytes))), "");
}

size_t Layout::append(Tensor tensor, std::string name) {
  if (const Error* problem = tensor.problem()) throw Error(*problem);
  const int64_t offset = size_bytes_;
  size_bytes_ = grown(size_bytes_, tensor.size_bytes());
  entries_.push_back({offset, std::move(tensor), std::move(name), {}});
  return entries_.size() - 1;
}

Output Output::of(std::string name, Layout layout) {
  const int64_t size_bytes = layout.size_bytes();
  return {std::move(name), size_bytes,
          [shared = std::make_shared<const Layout>(std::move(layout))] { return *shared; }};
}

Output Output::of_text(std::string name, std::string text) {
  Layout layout;
  layout.append(std::move(text));
  return of(std::move(name), std::move(layout));
}

int64_t Plan::size_bytes() const {
  int64_t total = 0;
  for (const Output& output : outputs) total = grown(total, output.size_bytes);
  return total;
}

}  // namespace reshard
