#include "formats/hf/like.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "engine/read/replicas.h"
#include "models/transformers/patterns.h"
#include "state/adapter.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

using transformers::LiveModel;
using Shapes = std::map<std::string, Dims>;
using Excuse = std::function<bool(const std::string& name)>;

bool never(const std::string& /*name*/) { return false; }

Shapes shapes_of(std::span<const NamedTensor> weights) {
  Shapes shapes;
  for (const NamedTensor& weight : weights) {
    if (!transformers::is_retired_buffer(weight))
      shapes.emplace(weight.name, weight.tensor.shape());
  }
  return shapes;
}

Shapes shapes_of(const LiveModel& live) {
  return shapes_of(Checkpoint{.parameters = live.parameters}.weights());
}

/// The base's shapes by name. Some published files, such as GPT-2's, lack the prefix that a model
/// with a head adds, so it is added if `own_names` have it.
Shapes with_own_prefix(const Shapes& shapes, std::span<const std::string> own_names) {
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

void require_none(const std::vector<std::string>& mismatches, std::string_view base) {
  if (mismatches.empty()) return;
  throw usage_error("the weights do not match those of {}:", base)
      .with_details(mismatches)
      .with_hint(message("check the base model; {}, {}, {} and {} change what is written",
                         option::kStripPrefix, option::kRename, option::kExclude, option::kKey));
}

std::string shape_mismatch(std::string_view name, const Dims& own, const Dims& base) {
  return formatted("'{}' has the shape {}, but the base has {}", name, to_string(own),
                   to_string(base));
}

/// How many tokens a run has added to the base's `tokens`, if that explains a tensor's new shape.
/// An embedding may have a few more rows than there are tokens.
std::optional<int64_t> added_tokens(const Dims& own, const Dims& base, int64_t tokens) {
  constexpr int64_t kMostSpareRows = 64;
  if (own.size() != base.size()) return std::nullopt;
  const auto [new_size, old_size] = std::ranges::mismatch(own, base);
  if (old_size == base.end() || !std::equal(new_size + 1, own.end(), old_size + 1) ||
      *old_size < tokens || *old_size - tokens > kMostSpareRows || *old_size - *new_size >= tokens)
    return std::nullopt;
  return *new_size - *old_size;
}

/// Takes another size of the vocabulary into `base`, if the embeddings and the head agree on it.
/// Tensors that are `unloaded` come from the base, and have no say.
void follow_vocabulary(const Shapes& own, Shapes& base, const Settings& base_config,
                       const Excuse& unloaded, ModelConfig* config, Notes& notes) {
  std::optional<int64_t> tokens = transformers::vocabulary_size_in(base_config);
  for (const auto& [name, shape] : base) {
    if (!tokens && is_input_embedding(name) && !shape.empty()) tokens = shape[0];
  }
  if (!tokens || config == nullptr) return;
  std::set<int64_t> changes;
  Shapes resized;
  bool has_embedding = false;
  for (const auto& [name, shape] : base) {
    const auto found = own.find(name);
    if (found == own.end()) continue;
    const bool is_of_tokens = (is_input_embedding(name) || is_head(name)) && !shape.empty();
    if (const std::optional<int64_t> added = added_tokens(found->second, shape, *tokens)) {
      changes.insert(*added);
      resized.insert(*found);
      has_embedding |= may_be_tied(name) || contains(name, "embed");
    } else if (is_of_tokens && shape[0] == tokens && !unloaded(name)) {
      changes.insert(0);
    }
  }
  if (changes.size() != 1 || !has_embedding) return;
  for (const auto& [name, shape] : resized) base[name] = shape;
  if (config->set_vocabulary(*tokens, *tokens + *changes.begin())) {
    notes.add(formatted("the run has {} tokens and the base {}: set vocab_size in config.json",
                        *tokens + *changes.begin(), *tokens));
  }
}

void require_same_shapes(const Shapes& own, const Shapes& base, std::string_view where,
                         const Excuse& may_be_new, const Excuse& may_be_absent) {
  std::vector<std::string> mismatches;
  for (const auto& [name, shape] : own) {
    const auto match = base.find(name);
    if (match == base.end() && !may_be_new(name)) {
      mismatches.push_back(formatted("'{}' is not in the base", name));
    } else if (match != base.end() && match->second != shape) {
      mismatches.push_back(shape_mismatch(name, shape, match->second));
    }
  }
  for (const auto& [name, shape] : base) {
    if (!own.contains(name) && !may_be_absent(name))
      mismatches.push_back(formatted("'{}' is missing", name));
  }
  require_none(mismatches, where);
}

/// The base's shapes under the names of the run's class. Another head has nothing to compare with.
Shapes base_shapes_for(const LiveModel& run, const LiveModel& base, Notes& notes) {
  const transformers::ClassFacts& own = run.model.facts();
  const transformers::ClassFacts& old = base.model.facts();
  if (own.name == old.name || !run.is_certain) return shapes_of(base);
  Shapes shapes;
  std::vector<std::string> old_head;
  for (const auto& [name, shape] : shapes_of(base)) {
    const bool is_below_head = transformers::is_within(name, old.base);
    std::string new_name = name.substr(is_below_head ? old.base.size() + 1 : 0);
    if (!own.base.empty()) new_name = formatted("{}.{}", own.base, new_name);
    if ((is_below_head || old.base.empty()) && run.model.outlines(new_name)) {
      shapes.emplace(new_name, shape);
    } else if (run.model.outlines(name) || (is_below_head && !base.model.outlines(name))) {
      shapes.emplace(is_below_head ? new_name : name, shape);
    } else if (!base.model.never_loads(name)) {
      old_head.push_back(name);
    }
  }
  notes.list(formatted("the run is a {}, which lacks the base's", own.name), old_head);
  return shapes;
}

/// Whether a tensor scores each token with one number, as the critic of TRL does.
bool is_value_head(const std::string& name, const Dims& shape) {
  return name.substr(0, name.find('.')).ends_with("_head") && !shape.empty() && shape[0] == 1;
}

/// Whether another class of a model's type has a place for a tensor, as for BERT's pooler.
bool is_of_another_class(const std::string& name, const LiveModel& live) {
  const auto has_it = [&](const transformers::ClassFacts& facts) {
    return std::ranges::any_of(facts.outline, std::bind_front(transformers::is_within, name));
  };
  return !live.model.outlines(name) &&
         std::ranges::any_of(transformers::classes_of(live.model.config().text("model_type")),
                             has_it);
}

/// A LoRA factor shares one side with its weight; which one depends on the kind of layer.
bool fits_its_base(const NamedTensor& own, const Dims& base_shape) {
  const Dims& shape = own.tensor.shape();
  if (!contains(own.name, ".lora_A.") && !contains(own.name, ".lora_B.")) return true;
  return std::ranges::find_first_of(shape, base_shape) != shape.end();
}

}  // namespace

void fit_to_base(const LiveModel& run, const LiveModel& base, ModelConfig* config, Notes& notes) {
  const transformers::ClassFacts& facts = run.model.facts();
  const Shapes own = shapes_of(run);
  Shapes shapes = base_shapes_for(run, base, notes);
  follow_vocabulary(own, shapes, base.model.config(),
                    std::bind_front(&transformers::Model::never_loads, &base.model), config, notes);
  for (const std::string_view labelled : facts.labels) {
    const auto scores = own.find(std::string(labelled));
    if (scores != own.end() && run.is_certain) shapes[scores->first] = scores->second;
  }

  // A module that the base lacks altogether is a new head, or a part that only the new head uses.
  transformers::Texts new_modules = facts.outline;
  std::erase_if(new_modules, [&](std::string_view path) {
    return std::ranges::any_of(
        shapes, [&](const auto& entry) { return transformers::is_within(entry.first, path); });
  });
  if (2 * new_modules.size() > facts.outline.size() && !run.is_certain) new_modules.clear();
  std::vector<std::string> value_heads;
  const auto may_be_new = [&](const std::string& name) {
    if (is_value_head(name, own.at(name)) && !run.model.outlines(name)) value_heads.push_back(name);
    return (!value_heads.empty() && value_heads.back() == name) || run.model.ignores(name) ||
           std::ranges::count(facts.unsaved, name) > 0 ||
           std::ranges::any_of(new_modules, std::bind_front(transformers::is_within, name));
  };
  std::vector<std::string> unused;
  const auto may_be_absent = [&](const std::string& name) {
    if (!run.model.never_loads(name) && !is_of_another_class(name, run)) return false;
    unused.push_back(name);
    return true;
  };
  require_same_shapes(own, shapes, base.model.where(), may_be_new, may_be_absent);
  notes.list(formatted("left out the base's tensors that a {} does not load", facts.name), unused);
  if (!value_heads.empty())
    notes.warn(formatted("kept {}, which a {} does not load", abridged(value_heads), facts.name));
}

void fit_unknown_model_to_base(std::vector<NamedTensor>& weights, const Checkpoint& base,
                               bool head_is_tied, ModelConfig* config, Notes& notes) {
  Shapes shapes = with_own_prefix(shapes_of(base.weights()), mapped(weights, &NamedTensor::name));
  std::vector<std::string> tied;
  for (const NamedTensor& own : weights) {
    const auto is_its_first_name = [&](const NamedTensor& other) {
      return shapes.contains(other.name) && are_identical(own.tensor, other.tensor);
    };
    if (!shapes.contains(own.name) && may_be_tied(own.name) &&
        std::ranges::any_of(weights, is_its_first_name))
      tied.push_back(own.name);
  }
  std::erase_if(weights,
                [&](const NamedTensor& own) { return std::ranges::count(tied, own.name) > 0; });
  notes.list("left out second names of tied weights, as the base does", tied);

  const Shapes own = shapes_of(weights);
  follow_vocabulary(own, shapes, transformers::config_of(base), never, config, notes);
  const auto is_tied_head = [&](const std::string& name) { return head_is_tied && is_head(name); };
  require_same_shapes(own, shapes, base.origin.path.string(), is_tied_head, is_tied_head);
}

void require_adapter_like(std::span<const NamedTensor> weights, const Checkpoint& base) {
  const std::string where = base.origin.path.string();
  Shapes shapes = shapes_of(base.weights());
  if (is_adapter(base.weights())) {
    return require_same_shapes(shapes_of(weights), shapes, where, never, never);
  }
  // An adapter has the names of the live model, under transformers 4 or 5.
  const auto adapted =
      mapped(weights, [](const NamedTensor& own) { return base_name_of(own.name); });
  shapes = with_own_prefix(shapes, adapted);
  if (const auto live = transformers::live_model_of(base, transformers::config_of(base)))
    shapes.merge(shapes_of(*live));
  std::vector<std::string> mismatches;
  for (size_t i = 0; i < weights.size(); ++i) {
    const NamedTensor& own = weights[i];
    if (!is_added_by_adapter(own.name)) continue;  // A new head need not be in the base.
    const auto match = shapes.find(adapted[i]);
    if (match == shapes.end()) {
      mismatches.push_back(
          formatted("'{}' adapts '{}', which is not in the base", own.name, adapted[i]));
    } else if (!fits_its_base(own, match->second)) {
      mismatches.push_back(shape_mismatch(own.name, own.tensor.shape(), match->second));
    }
  }
  require_none(mismatches, where);
}

}  // namespace reshard
