#include "formats/megatron/sections.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "base/text.h"
#include "state/parameters.h"

namespace reshard {
namespace {

struct Fused {
  /// How its name ends in the model. In a stored key, `stem` and a section's name take that place.
  std::string_view name;
  std::string_view stem;
  std::vector<std::string_view> sections;

  /// What comes before `stem`, if `key` is that of the first section.
  std::optional<std::string> prefix_in(const std::string& key) const {
    const std::string end = formatted("{}{}", stem, sections[0]);
    return key.ends_with(end) ? std::optional(key.substr(0, key.size() - end.size()))
                              : std::nullopt;
  }
  std::string key(std::string_view prefix, size_t section) const {
    return formatted("{}{}{}", prefix, stem, sections[section]);
  }
};

const std::vector<Fused>& fused_tensors() {
  static const std::vector<Fused> table{
      // Mamba-2.
      {".mixer.in_proj.weight", ".mixer.in_proj.weight.", {"z", "x", "B", "C", "dt"}},
      {".mixer.conv1d_weight", ".mixer.conv1d.weight.", {"x", "B", "C"}},
      {".mixer.conv1d_bias", ".mixer.conv1d.bias.", {"x", "B", "C"}},
      // The gated delta net.
      {".self_attention.in_proj.weight",
       ".self_attention.in_proj.weight.",
       {"query", "key", "value", "z", "beta", "alpha"}},
      {".self_attention.conv1d.weight",
       ".self_attention.conv1d.weight.",
       {"query", "key", "value"}},
      {".self_attention.conv1d.bias", ".self_attention.conv1d.bias.", {"query", "key", "value"}},
  };
  return table;
}

using Unjoined = std::map<std::string, const Parameter*>;

/// Other blocks have tensors of the same name with other sections, whose order is not known.
bool has_just_the_sections(const Unjoined& keys, const Fused& fused, std::string_view prefix) {
  const std::string stem = formatted("{}{}", prefix, fused.stem);
  size_t found = 0;
  for (auto key = keys.lower_bound(stem); key != keys.end() && key->first.starts_with(stem);
       ++key, ++found) {
    const Tensor& section = key->second->weight.value();
    if (section.rank() == 0 || section.numel() == 0 ||
        std::ranges::count(fused.sections, key->first.substr(stem.size())) == 0)
      return false;
  }
  return found == fused.sections.size();
}

/// The lengths that `join_sections` recorded, or null. Its rule comes after any of the user's.
const Dims* recorded_sections(const Checkpoint& checkpoint, const std::string& name,
                              const Fused& fused) {
  const std::vector<std::string> patterns{as_glob(name)};
  for (const Rule& rule : std::views::reverse(checkpoint.rules)) {
    if (rule.patterns == patterns && rule.cut.sections.size() == fused.sections.size())
      return &rule.cut.sections;
  }
  return nullptr;
}

}  // namespace

void join_sections(Checkpoint& checkpoint) {
  Unjoined unjoined;
  const std::vector<Parameter> stored = std::exchange(checkpoint.parameters, {});
  for (const Parameter& parameter : stored) unjoined.emplace(parameter.name, &parameter);

  for (const Parameter& first : stored) {
    for (const Fused& fused : fused_tensors()) {
      const std::optional<std::string> prefix = fused.prefix_in(first.name);
      if (!prefix || !has_just_the_sections(unjoined, fused, *prefix)) continue;
      std::vector<Parameter> parts;
      Cut cut{.axis = 0, .sections = {}};
      for (size_t i = 0; i < fused.sections.size(); ++i) {
        parts.push_back(*unjoined.extract(fused.key(*prefix, i)).mapped());
        cut.sections.push_back(shape_of(parts.back())[0]);
      }
      Parameter& whole = checkpoint.parameters.emplace_back(combined(
          parts, [](std::span<const Tensor> rows) { return Tensor::concatenate(rows, 0); }));
      whole.name = formatted("{}{}", *prefix, fused.name);
      checkpoint.rules.push_back({{as_glob(whole.name)}, std::move(cut)});
    }
  }
  for (const Parameter& parameter : stored) {
    if (unjoined.contains(parameter.name)) checkpoint.parameters.push_back(parameter);
  }
}

std::vector<Parameter> with_sections_apart(const Checkpoint& checkpoint) {
  std::vector<Parameter> apart;
  for (const Parameter& whole : checkpoint.parameters) {
    const auto fused = std::ranges::find_if(
        fused_tensors(), [&](const Fused& one) { return whole.name.ends_with(one.name); });
    const Dims* recorded = fused != fused_tensors().end()
                               ? recorded_sections(checkpoint, whole.name, *fused)
                               : nullptr;
    if (recorded == nullptr) {
      apart.push_back(whole);
      continue;
    }
    const Dims& shares = *recorded;
    const int64_t unit = shape_of(whole).at(0) / std::reduce(shares.begin(), shares.end());
    int64_t first_row = 0;
    for (size_t i = 0; i < shares.size(); ++i) {
      const int64_t rows = shares[i] * unit;
      Parameter& part = apart.emplace_back(transformed(
          whole, [&](const Tensor& tensor) { return tensor.narrow(0, first_row, rows); }));
      part.name = fused->key(whole.name.substr(0, whole.name.size() - fused->name.size()), i);
      first_row += rows;
    }
  }
  return apart;
}

}  // namespace reshard
