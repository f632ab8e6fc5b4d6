#include "jobs/inspect/inspect.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <unordered_map>

#include "engine/read/scanner.h"
#include "jobs/locate/read.h"
#include "storage/input_file.h"
#include "transforms/common_form.h"
#include "transforms/select.h"

namespace reshard {
namespace {

/// The sum of the hashes of a tensor's blocks, with each 64-bit half added on its own. Unlike a
/// hash of all bytes, a sum lets threads take the blocks in any order.
struct Sum {
  std::atomic<uint64_t> high = 0;
  std::atomic<uint64_t> low = 0;

  void add(Elements elements, int64_t first_position) {
    const size_t unit_bytes = kScanUnit * width_of(elements.dtype);
    uint64_t number = first_position / kScanUnit;
    for (size_t at = 0; at < elements.bytes.size(); at += unit_bytes) {
      const std::string_view unit = elements.bytes.substr(at, unit_bytes);
      const XXH128_hash_t hash = XXH3_128bits_withSeed(unit.data(), unit.size(), number++);
      high += hash.high64;
      low += hash.low64;
    }
  }
};

std::string hash_of(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return formatted("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace

std::vector<PartDigest> digest(const Location& checkpoint, const SourceOptions& options) {
  // A digest gives no state to any weight, so it may assume the model's order wherever that fits.
  Checkpoint source =
      open_for_comparing(checkpoint, options, std::nullopt, PartsToRead::Order::kModelIfItFits);
  reading(source.origin.path, [&] {
    source = select_parameters(std::move(source), {});
    if (has_known_qkv_order(source)) to_common_qkv_order(source);
    to_common_names(source);
    if (const auto tokens = recorded_vocabulary(source)) trim_vocabulary(source, *tokens);
  });

  std::vector<Scanner::Item> items;
  std::unordered_map<const void*, size_t> positions;
  for (const Part part : kAllParts) {
    for (const auto& [name, tensor] : tensors_of(source, part)) {
      if (positions.emplace(tensor.identity(), items.size()).second) items.push_back({tensor});
    }
  }
  std::vector<Sum> sums(items.size());
  InputWatch watch;
  watch.add(source.origin.files);
  Scanner scanner(checkpoint.context());
  scanner.scan(items, [&](size_t item, int64_t first_position, std::span<const Elements> blocks) {
    sums[item].add(blocks[0], first_position);
  });
  scanner.finish_records();
  watch.require_unchanged();

  std::vector<PartDigest> parts;
  for (const Part part : kAllParts) {
    PartDigest result{.part = part};
    for (const auto& [name, tensor] : tensors_of(source, part)) {
      const Sum& sum = sums[positions.at(tensor.identity())];
      result.tensors[name] = hash_of(
          formatted("{} {:016x}{:016x}", tensor.describe(), sum.high.load(), sum.low.load()));
    }
    std::string listing;
    for (const auto& [name, hash] : result.tensors) listing += hash + name + '\0';
    result.digest = hash_of(listing);
    if (!result.tensors.empty()) parts.push_back(std::move(result));
  }
  return parts;
}

}  // namespace reshard
