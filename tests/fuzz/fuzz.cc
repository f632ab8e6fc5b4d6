// libFuzzer's entry to the parsers. FUZZ_TARGET picks one of the targets.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "engine/read/gather.h"
#include "fuzz/targets.h"
#include "storage/local_store.h"

namespace reshard {

void require(bool is_kept, const char* promise) {
  if (is_kept) return;
  std::fputs(formatted("a promise is broken: {}\n", promise).c_str(), stderr);
  std::abort();
}

bool is_accepted(const std::function<void()>& parse) {
  try {
    reading("input", parse);
    return true;
  } catch (const Error&) {
    return false;
  }
}

Location as_file(std::string_view bytes) {
  static const int file = memfd_create("input", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, bytes.data(), bytes.size(), 0) < 0) std::abort();
  return make_context()->locate(formatted("/proc/self/fd/{}", file));
}

std::string read_start_of(const Tensor& tensor, bool checks_crc) {
  if (tensor.problem() != nullptr) return "";
  const int64_t count = std::min(tensor.numel(), kMostBytesRead / width_of(tensor.dtype()));
  std::string bytes(count * width_of(tensor.dtype()), '\0');
  ChecksumTracker tracker;
  Gatherer(checks_crc ? &tracker : nullptr, 4096).gather_range(tensor, 0, count, bytes.data());
  return bytes;
}

}  // namespace reshard

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  using namespace reshard;
  static const std::map<std::string_view, void (*)(std::string_view)> targets{
      {"metadata", fuzz_metadata}, {"item", fuzz_item},     {"tensor_file", fuzz_tensor_file},
      {"yaml", fuzz_yaml},         {"config", fuzz_config}, {"text", fuzz_text}};
  static const char* const name = std::getenv("FUZZ_TARGET");
  is_accepted([&] { targets.at(name != nullptr ? name : "")({bytes, size}); });
  return 0;
}
