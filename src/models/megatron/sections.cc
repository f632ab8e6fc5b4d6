#include "models/megatron/sections.h"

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
  /// A letter for the length of each section: 'K' for all keys, 'V' for all values, and 'H' for one
  /// row for each head.
  std::string_view lengths;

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
      {".mixer.in_proj.weight", ".mixer.in_proj.weight.", {"z", "x", "B", "C", "dt"}, "VVKKH"},
      {".mixer.conv1d_weight", ".mixer.conv1d.weight.", {"x", "B", "C"}, "VKK"},
      {".mixer.conv1d_bias", ".mixer.conv1d.bias.", {"x", "B", "C"}, "VKK"},
      // Earlier releases have a module for the convolution.
      {".mixer.conv1d.weight", ".mixer.conv1d.weight.", {"x", "B", "C"}, "VKK"},
      {".mixer.conv1d.bias", ".mixer.conv1d.bias.", {"x", "B", "C"}, "VKK"},
      // The gated delta net.
      {".self_attention.in_proj.weight",
       ".self_attention.in_proj.weight.",
       {"query", "key", "value", "z", "beta", "alpha"},
       "KKVVHH"},
      {".self_attention.conv1d.weight",
       ".self_attention.conv1d.weight.",
       {"query", "key", "value"},
       "KKV"},
      {".self_attention.conv1d.bias",
       ".self_attention.conv1d.bias.",
       {"query", "key", "value"},
       "KKV"},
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

const Fused* fused_row_of(std::string_view name) {
  const auto row = std::ranges::find_if(fused_tensors(),
                                        [&](const Fused& one) { return name.ends_with(one.name); });
  return row != fused_tensors().end() ? &*row : nullptr;
}

/// The last rule for just this tensor that has its sections. Any of the user's come before it.
const Dims* sections_in(std::span<const Rule> rules, const std::string& name, const Fused& fused) {
  const std::vector<std::string> patterns{as_glob(name)};
  for (const Rule& rule : std::views::reverse(rules)) {
    if (rule.patterns == patterns && rule.cut.sections.size() == fused.sections.size())
      return &rule.cut.sections;
  }
  return nullptr;
}

using Shapes = std::map<std::string_view, Dims>;

/// Works the lengths out from the other tensors of the block that starts with `block`. Gives
/// nothing if one of those is missing.
Dims lengths_of(const Fused& fused, const std::string& block, const Shapes& shapes) {
  const auto length = [&](std::string_view name, size_t axis) -> int64_t {
    const auto found = shapes.find(block + std::string(name));
    return found != shapes.end() && axis < found->second.size() ? found->second[axis] : 0;
  };
  const int64_t heads = length("A_log", 0);
  const int64_t values = length("out_proj.weight", 1);
  const int64_t keys = (length("conv1d.weight", 0) + length("conv1d_weight", 0) - values) / 2;
  if (heads <= 0 || values <= 0 || keys <= 0) return {};
  return mapped(fused.lengths, [&](char letter) {
    return letter == 'K' ? keys : letter == 'V' ? values : heads;
  });
}

}  // namespace

std::vector<Rule> section_rules(std::span<const Parameter> parameters) {
  Shapes shapes;
  for (const Parameter& one : parameters) {
    if (one.weight && !contains(one.name, ".mlp.")) shapes.emplace(one.name, one.weight->shape());
  }
  std::vector<Rule> rules;
  for (const auto& [name, shape] : shapes) {
    const Fused* fused = fused_row_of(name);
    if (fused == nullptr || shape.empty()) continue;
    const size_t end = name.size() - fused->name.size() + fused->name.find('.', 1) + 1;
    Dims lengths = lengths_of(*fused, std::string(name.substr(0, end)), shapes);
    if (!lengths.empty() && std::reduce(lengths.begin(), lengths.end()) == shape[0])
      rules.push_back({{as_glob(name)}, {0, std::move(lengths)}});
  }
  return rules;
}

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
  std::vector<Rule> rules = checkpoint.rules;
  append(rules, section_rules(checkpoint.parameters));
  std::vector<Parameter> apart;
  for (const Parameter& whole : checkpoint.parameters) {
    const Fused* fused = fused_row_of(whole.name);
    if (fused == nullptr) {
      apart.push_back(whole);
      continue;
    }
    const Dims* recorded = sections_in(rules, whole.name, *fused);
    if (recorded == nullptr)
      throw Malformed("torch_dist stores '{}' in sections, whose lengths are not known",
                      whole.name);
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
