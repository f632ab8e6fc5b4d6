#include "core/partition.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"

namespace reshard {
namespace {

/// The length of each section in a tensor of this shape, whole or part.
Dims section_lengths(const Dims& sections, const Dims& shape, size_t axis) {
  if (axis >= shape.size()) {
    throw Malformed("its rule cuts axis {}, but it has the shape {}", axis, to_string(shape));
  }
  const int64_t total = std::accumulate(sections.begin(), sections.end(), int64_t{0}, checked_add);
  Dims lengths;
  for (const int64_t section : sections) {
    const int64_t scaled = checked_multiply(shape[axis], section);
    if (scaled % total != 0) {
      throw Malformed("axis {} of {} cannot have sections in the proportions {}", axis,
                      to_string(shape), to_string(sections));
    }
    lengths.push_back(scaled / total);
  }
  return lengths;
}

}  // namespace

int64_t Cut::most_parts(const Dims& shape) const {
  if (!axis) return 0;
  const Dims lengths = section_lengths(sections, shape, *axis);
  return std::accumulate(lengths.begin(), lengths.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
}

Tensor Cut::part_of(const Tensor& whole, int64_t part, int64_t parts) const {
  if (!axis || parts == 1) return whole;
  std::vector<Tensor> pieces;
  int64_t begin = 0;
  for (const int64_t length : section_lengths(sections, whole.shape(), *axis)) {
    pieces.push_back(whole.narrow(*axis, begin + (length / parts * part), length / parts));
    begin += length;
  }
  return Tensor::concatenate(pieces, *axis);
}

Tensor Cut::join(std::span<const Tensor> parts) const {
  if (!axis || parts.size() == 1) return parts[0];
  if (may_be_uneven) return Tensor::concatenate(parts, *axis);
  for (const Tensor& part : parts) {
    if (!part.has_type_of(parts[0])) {
      throw Malformed("it is {} on one rank and {} on another", parts[0].describe(),
                      part.describe());
    }
  }
  std::vector<Tensor> pieces;
  int64_t begin = 0;
  for (const int64_t length : section_lengths(sections, parts[0].shape(), *axis)) {
    for (const Tensor& part : parts) pieces.push_back(part.narrow(*axis, begin, length));
    begin += length;
  }
  return Tensor::concatenate(pieces, *axis);
}

const Rule* find_rule(std::span<const Rule> rules, const std::string& name) {
  const auto matches = [&](const std::string& pattern) { return matches_glob(pattern, name); };
  const auto rule = std::ranges::find_if(
      rules, [&](const Rule& one) { return std::ranges::any_of(one.patterns, matches); });
  return rule == rules.end() ? nullptr : &*rule;
}

std::string as_glob(std::string_view name) {
  std::string glob;
  for (const char letter : name)
    glob += contains("*?[\\", {&letter, 1}) ? std::string{'\\', letter} : std::string{letter};
  return glob;
}

}  // namespace reshard
