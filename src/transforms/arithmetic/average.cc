#include "transforms/arithmetic/average.h"

#include <map>

#include "base/text.h"
#include "containers/json.h"
#include "engine/read/replicas.h"
#include "models/megatron/args.h"
#include "models/megatron/fsdp.h"
#include "models/transformers/live_model.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/parameters.h"
#include "transforms/arithmetic/dequantize.h"
#include "transforms/arithmetic/formulas.h"
#include "transforms/common_form.h"
#include "transforms/respell.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

using TensorsByName = std::map<std::string, Tensor>;

/// A tensor's name, whatever wraps it.
std::string matching_name(const std::string& name) {
  return without_adapter_name(plain_name(name));
}

TensorsByName tensors_by_name(const Checkpoint& model) {
  TensorsByName tensors;
  for (const auto& [name, tensor] : model.weights()) {
    if (!tensors.emplace(matching_name(name), tensor).second)
      throw ambiguous("{}: it has '{}' twice, in different wrappers", model.origin.path, name);
  }
  return tensors;
}

std::vector<std::string> tensor_differences(const TensorsByName& first,
                                            const TensorsByName& other) {
  std::vector<std::string> lines;
  for (const auto& [name, tensor] : first) {
    const auto twin = other.find(name);
    if (twin == other.end()) {
      lines.push_back(formatted("'{}' is missing", name));
    } else if (twin->second.shape() != tensor.shape() ||
               is_floating(twin->second.dtype()) != is_floating(tensor.dtype())) {
      lines.push_back(
          formatted("'{}' is {}, not {}", name, twin->second.describe(), tensor.describe()));
    }
  }
  for (const auto& [name, tensor] : other) {
    if (!first.contains(name)) lines.push_back(formatted("'{}' is not in the first", name));
  }
  return lines;
}

/// Some settings give tensors another meaning, and yet leave their names and shapes as they are.
std::vector<std::string> setting_differences(const Checkpoint& first, const Checkpoint& other) {
  std::vector<std::string> lines;
  const auto compare = [&](const Settings& own, const Settings& twin,
                           std::initializer_list<std::string_view> keys) {
    for (const std::string_view key : keys) {
      if (!own.has(key) || !twin.has(key)) continue;
      const std::string left = to_json(own.get(key), JsonStyle::kCompact);
      const std::string right = to_json(twin.get(key), JsonStyle::kCompact);
      if (left != right) lines.push_back(formatted("{} is {}, not {}", key, right, left));
    }
  };
  compare(transformers::config_of(first), transformers::config_of(other),
          {"model_type", "num_attention_heads"});
  compare(json_beside(first, "adapter_config.json"), json_beside(other, "adapter_config.json"),
          {"peft_type", "lora_alpha", "use_rslora", "alpha_pattern"});
  compare(args_of(first), args_of(other),
          {"num_attention_heads", "num_query_groups", "rotary_interleaved", "apply_layernorm_1p",
           "layernorm_zero_centered_gamma"});
  return lines;
}

bool are_spelled_alike(std::span<const Checkpoint> models) {
  const TensorsByName first = tensors_by_name(models[0]);
  return std::ranges::all_of(models.subspan(1), [&](const Checkpoint& other) {
    return tensor_differences(first, tensors_by_name(other)).empty() &&
           setting_differences(models[0], other).empty();
  });
}

void keep_only_weights(Checkpoint& model) {
  undo_megatron_fsdp(model);
  model.optimizer.reset();
  std::erase_if(model.parameters, [](const Parameter& one) { return !one.weight; });
  for (Parameter& one : model.parameters)
    one = {.name = one.name, .kind = one.kind, .weight = one.weight};
  if (model.parameters.empty())
    throw not_found("{}: there are no weights in it", model.origin.path);
  dequantize(model, std::nullopt);
  require_unquantized(model, "averaged");
}

/// Tensor parallelism pads a vocabulary to a size of its own. This gives all that of the first.
void pad_like_first(std::span<Checkpoint> models) {
  const std::optional<int64_t> tokens = recorded_vocabulary(models[0]);
  for (Checkpoint& other : models.subspan(1)) {
    if (!tokens || recorded_vocabulary(other) != tokens) continue;
    for (Parameter* one : padded_parameters(other)) {
      if (const Parameter* twin = find_parameter(models[0].parameters, one->name))
        *one = with_rows(*one, shape_of(*twin).at(0));
    }
  }
}

/// Gives all models the live names of transformers.
void spell_as_transformers(std::span<Checkpoint> models, Translation translation) {
  const auto is_described = [](const Checkpoint& one) {
    return !has_foreign_names(one) && one.side_file("config.json");
  };
  const auto described = std::ranges::find_if(models, is_described);
  const std::optional<Checkpoint> base =
      described != models.end() ? std::optional(*described) : std::nullopt;
  if (base) translation.like = &*base;
  for (Checkpoint& model : models) {
    const bool is_foreign = has_foreign_names(model);
    if (is_foreign) {
      translate_for_transformers(model, translation);
      model.extras.clear();
      model.templates.clear();
      model.rules.clear();
      model.origin.format.framework = Framework::kTransformers;
    }
    if (translation.like != nullptr) fill_side_files(model, *translation.like);
    if (std::optional<Checkpoint> live = with_live_names(model)) model = std::move(*live);
  }
}

/// Whether an integer tensor counts steps, and so differs from one checkpoint to the next.
bool is_counter(std::string_view name) {
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  return std::ranges::any_of(split(leaf, '_'),
                             [](const std::string& word) {
                               return is_one_of(word, {"tracked", "step", "steps", "count",
                                                       "counter", "updates", "averaged"});
                             }) ||
         leaf.ends_with("tokens_per_expert");
}

Tensor mean_of(const std::string& name, std::span<const Tensor> tensors,
               std::span<const double> weights, std::span<const Checkpoint> models) {
  if (is_floating(tensors[0].dtype())) {
    const bool is_one_type =
        std::ranges::count(tensors, tensors[0].dtype(), &Tensor::dtype) == std::ssize(tensors);
    const Tensor sum = weighted_sum(tensors, {weights.begin(), weights.end()});
    return is_one_type ? sum.rounded(tensors[0].dtype(), name) : sum;
  }
  if (is_counter(name)) return tensors.back();
  for (size_t i = 1; i < tensors.size(); ++i) {
    if (are_identical(tensors[0], tensors[i])) continue;
    const Error error =
        usage_error("{}: '{}' differs from that of {}, and {} cannot be averaged",
                    models[i].origin.path, name, models[0].origin.path, name_of(tensors[0].dtype()))
            .with_hint(message("leave it out with {}", option::kExclude(as_glob(name))));
    return Tensor::unreadable(tensors[0].dtype(), tensors[0].shape(), error);
  }
  return tensors[0];
}

}  // namespace

Checkpoint average_of(std::vector<Checkpoint> models, std::span<const double> weights,
                      const Translation& translation) {
  std::ranges::for_each(models, keep_only_weights);
  if (std::ranges::all_of(models, has_known_qkv_order))
    std::ranges::for_each(models, to_common_qkv_order);
  pad_like_first(models);
  if (!are_spelled_alike(models)) spell_as_transformers(models, translation);

  const std::vector<TensorsByName> tensors = mapped(models, tensors_by_name);
  Checkpoint result = models[0];
  for (size_t i = 1; i < models.size(); ++i) {
    std::vector<std::string> lines = tensor_differences(tensors[0], tensors[i]);
    append(lines, setting_differences(models[0], models[i]));
    if (!lines.empty()) {
      throw usage_error("{}: it is not the same model as {}:", models[i].origin.path,
                        models[0].origin.path)
          .with_details(lines);
    }
    result.notes.add(models[i].notes);
  }

  result.origin.has_restored_head = false;
  // Weights that are tied in all checkpoints stay tied.
  std::map<std::vector<const void*>, Tensor> means;
  for (Parameter& one : result.parameters) {
    const std::string name = matching_name(one.name);
    const auto operands = mapped(tensors, [&](const TensorsByName& all) { return all.at(name); });
    const auto identities = mapped(operands, &Tensor::identity);
    if (!means.contains(identities))
      means.emplace(identities, mean_of(one.name, operands, weights, models));
    one.weight = means.at(identities);
  }
  if (is_adapter(result.weights())) {
    result.notes.warn(
        "the mean of adapters is not the mean of the models that they make; for that, merge each "
        "adapter first");
  }
  return result;
}

}  // namespace reshard
