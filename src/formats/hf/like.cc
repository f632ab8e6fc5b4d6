#include <algorithm>
#include <map>

#include "base/text.h"
#include "engine/read/replicas.h"
#include "formats/hf/write.h"
#include "models/published_names.h"
#include "state/adapter.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

using Shapes = std::map<std::string, Dims>;

/// Constants that older releases saved, and that transformers now ignores.
bool is_retired_buffer(std::string_view name, const Dims& shape) {
  return (ends_in_component(name, "bias") && shape.size() == 4) ||
         ends_in_component(name, "masked_bias") || ends_in_component(name, "rotary_emb.inv_freq") ||
         ends_in_component(name, "position_ids");
}

/// The base's shapes by name. Some published files, such as GPT-2's, lack the prefix that a model
/// with a head adds, so it is added if `weights` have it.
Shapes base_shapes(const Checkpoint& base, std::span<const NamedTensor> weights,
                   const std::function<std::string(std::string)>& in_base = std::identity()) {
  std::vector<std::string> own_names;
  for (const NamedTensor& weight : weights) own_names.push_back(in_base(weight.name));
  Shapes shapes;
  for (const auto& [name, tensor] : base.weights()) shapes.emplace(name, tensor.shape());
  const auto is_known = [&](const std::string& name) {
    return shapes.contains(name) && !is_head(name);
  };
  if (std::ranges::any_of(own_names, is_known)) return shapes;
  for (const std::string prefix : {"transformer.", "model."}) {
    const auto is_known_bare = [&](const std::string& name) {
      return name.starts_with(prefix) && is_known(name.substr(prefix.size()));
    };
    if (std::ranges::none_of(own_names, is_known_bare)) continue;
    Shapes prefixed;
    for (const auto& [name, shape] : shapes)
      prefixed.emplace(is_head(name) ? name : prefix + name, shape);
    return prefixed;
  }
  return shapes;
}

void require_none(const std::vector<std::string>& mismatches, const Checkpoint& base) {
  if (mismatches.empty()) return;
  throw usage_error("the weights do not match those of {}:", base.origin.path)
      .with_details(mismatches)
      .with_hint(message("check the base model; {}, {} and {} change what is written",
                         option::kStripPrefix, option::kExclude, option::kKey));
}

std::string shape_mismatch(const NamedTensor& own, const Dims& base_shape) {
  return formatted("'{}' has the shape {}, but the base has {}", own.name,
                   to_string(own.tensor.shape()), to_string(base_shape));
}

/// A LoRA factor shares one side with its weight; which one depends on the kind of layer.
bool fits_its_base(const NamedTensor& own, const Dims& base_shape) {
  const Dims& shape = own.tensor.shape();
  if (!contains(own.name, ".lora_A.") && !contains(own.name, ".lora_B.")) return true;
  return std::ranges::find_first_of(shape, base_shape) != shape.end();
}

}  // namespace

void follow_base(std::vector<NamedTensor>& weights, const Checkpoint& base, Notes& notes) {
  const std::map<std::string, std::string> published = published_names(weights, base.weights());
  std::vector<std::string> renamed;
  for (NamedTensor& weight : weights) {
    if (published.contains(weight.name))
      weight.name = renamed.emplace_back(published.at(weight.name));
  }
  notes.list("took the base's names for", renamed);

  const Shapes shapes = base_shapes(base, weights);
  std::vector<std::string> tied;
  for (const NamedTensor& own : weights) {
    const auto is_its_first_name = [&](const NamedTensor& other) {
      return shapes.contains(other.name) && are_identical(own.tensor, other.tensor);
    };
    if (!shapes.contains(own.name) && may_be_tied(own.name) &&
        std::ranges::any_of(weights, is_its_first_name))
      tied.push_back(own.name);
  }
  std::erase_if(weights, [&](const NamedTensor& own) {
    return std::ranges::find(tied, own.name) != tied.end();
  });
  notes.list("left out second names of tied weights, as the base does", tied);
}

void require_like(std::span<const NamedTensor> weights, const Checkpoint& base, bool head_is_tied) {
  Shapes shapes = base_shapes(base, weights);
  const auto is_excused = [&](const std::string& name, const Dims& shape) {
    return is_retired_buffer(name, shape) || (head_is_tied && is_head(name));
  };
  std::vector<std::string> mismatches;
  for (const NamedTensor& own : weights) {
    const auto match = shapes.extract(own.name);
    if (!match && !is_excused(own.name, own.tensor.shape())) {
      mismatches.push_back(formatted("'{}' is not in the base", own.name));
    } else if (match && match.mapped() != own.tensor.shape()) {
      mismatches.push_back(shape_mismatch(own, match.mapped()));
    }
  }
  for (const auto& [name, shape] : shapes) {
    if (!is_excused(name, shape)) mismatches.push_back(formatted("'{}' is missing", name));
  }
  require_none(mismatches, base);
}

void require_adapter_like(std::span<const NamedTensor> weights, const Checkpoint& base) {
  if (is_adapter(base.weights())) {
    require_like(weights, base, /*head_is_tied=*/false);
    return;
  }
  const Shapes shapes = base_shapes(base, weights, base_name_of);
  std::vector<std::string> mismatches;
  for (const NamedTensor& own : weights) {
    if (!is_added_by_adapter(own.name)) continue;  // A new head need not be in the base.
    const std::string name = base_name_of(own.name);
    const auto match = shapes.find(name);
    if (match == shapes.end()) {
      mismatches.push_back(formatted("'{}' adapts '{}', which is not in the base", own.name, name));
    } else if (!fits_its_base(own, match->second)) {
      mismatches.push_back(shape_mismatch(own, match->second));
    }
  }
  require_none(mismatches, base);
}

}  // namespace reshard
