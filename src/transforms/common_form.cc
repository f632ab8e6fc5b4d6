#include "transforms/common_form.h"

#include <algorithm>

#include "base/text.h"
#include "models/megatron/args.h"
#include "models/megatron/names.h"
#include "models/rules/builtin.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/parameters.h"

namespace reshard {
namespace {

void rename(Checkpoint& checkpoint, const std::function<void(std::string&)>& change) {
  for (Parameter& parameter : checkpoint.parameters) {
    change(parameter.name);
    change(parameter.optimizer_name);
  }
  if (!checkpoint.optimizer) return;
  for (OptimizerGroup& group : checkpoint.optimizer->groups)
    std::ranges::for_each(group.members, change);
}

void strip_module_prefix(Checkpoint& checkpoint) {
  constexpr std::string_view kPrefix = "module.";
  const auto is_wrapped = [&](const Parameter& one) {
    return (one.weight ? one.name : one.optimizer_name).starts_with(kPrefix);
  };
  while (!checkpoint.parameters.empty() && std::ranges::all_of(checkpoint.parameters, is_wrapped)) {
    rename(checkpoint, [&](std::string& name) {
      if (name.starts_with(kPrefix)) name.erase(0, kPrefix.size());
    });
  }
}

bool is_whole_model_of(const Checkpoint& checkpoint, NameScheme scheme) {
  return name_scheme_of(checkpoint.parameters) == scheme &&
         std::ranges::all_of(checkpoint.parameters,
                             [](const Parameter& one) { return one.weight.has_value(); });
}

/// What `merge --part optimizer` wrote has no weights, and only the optimizer's names.
void spell_optimizer_as_local(Checkpoint& checkpoint) {
  std::vector<Parameter> named = checkpoint.parameters;
  for (Parameter& parameter : named) parameter.name = parameter.optimizer_name;
  const NameScheme scheme = name_scheme_of(named);
  if (scheme != NameScheme::kMegatronCore && scheme != NameScheme::kMegatronLegacy) return;
  spell_decoder_as_local(named);
  checkpoint.parameters = std::move(named);
  follow_new_names(checkpoint);
}

}  // namespace

bool has_blank_optimizer(const Checkpoint& checkpoint) {
  const auto has_settings = [](const OptimizerGroup& group) {
    return !group.settings.root.fields().empty();
  };
  return checkpoint.optimizer && std::ranges::none_of(checkpoint.optimizer->groups, has_settings) &&
         checkpoint.optimizer_state().empty();
}

bool has_known_qkv_order(const Checkpoint& checkpoint) {
  if (!is_whole_model_of(checkpoint, NameScheme::kMegatronLegacy)) return true;
  const std::optional<double> version = known_qkv_version(checkpoint, checkpoint.parameters);
  return version >= 2 || (version && args_of(checkpoint).has("num_attention_heads"));
}

void to_common_qkv_order(Checkpoint& checkpoint) {
  if (!is_whole_model_of(checkpoint, NameScheme::kMegatronLegacy)) return;
  const double version = qkv_version(checkpoint, checkpoint.parameters);
  if (version < 2)
    modernize_qkv(checkpoint.parameters, version,
                  args_of(checkpoint).required_count("num_attention_heads"));
}

void to_common_names(Checkpoint& checkpoint) {
  strip_module_prefix(checkpoint);
  // With several adapters, only their names keep their weights apart.
  const std::vector<NamedTensor> weights = checkpoint.weights();
  const bool has_one_adapter = is_adapter(weights) && live_adapters_in(weights).size() <= 1;
  rename(checkpoint, [&](std::string& name) {
    if (has_one_adapter || contains(name, ".default")) name = without_adapter_name(name);
  });
  if (weights.empty()) {
    spell_optimizer_as_local(checkpoint);
  } else if (is_whole_model_of(checkpoint, NameScheme::kMegatronCore) ||
             is_whole_model_of(checkpoint, NameScheme::kMegatronLegacy)) {
    spell_decoder_as_local(checkpoint.parameters);
    follow_new_names(checkpoint);
  }
}

void spell_all_blocks_as_local(Checkpoint& checkpoint) {
  if (!is_whole_model_of(checkpoint, NameScheme::kMegatronCore)) return;
  spell_as_local(checkpoint.parameters);
  follow_new_names(checkpoint);
}

std::optional<int64_t> recorded_vocabulary(const Checkpoint& checkpoint) {
  return vocabulary_in(args_of(checkpoint));
}

std::vector<Parameter*> padded_parameters(Checkpoint& checkpoint) {
  std::vector<Parameter*> padded;
  for (Parameter& parameter : checkpoint.parameters) {
    const Rule* rule = find_rule(checkpoint.rules, parameter.name);
    const bool is_vocabulary = rule != nullptr && rule->is_vocabulary;
    if ((is_vocabulary || is_word_embedding(parameter.name) || is_output_layer(parameter.name)) &&
        parameter.weight && parameter.weight->rank() > 0)
      padded.push_back(&parameter);
  }
  return padded;
}

void trim_vocabulary(Checkpoint& checkpoint, int64_t tokens) {
  for (Parameter* parameter : padded_parameters(checkpoint)) {
    if (shape_of(*parameter)[0] > tokens) *parameter = with_rows(*parameter, tokens);
  }
}

std::vector<NamedTensor> tensors_of(const Checkpoint& checkpoint, Part part) {
  if (part == Part::kModel) return checkpoint.weights();
  return part == Part::kMaster ? checkpoint.master_weights() : checkpoint.optimizer_state();
}

std::string_view name_of(Part part) {
  constexpr std::array kNames{"model", "master", "optimizer"};
  return kNames.at(static_cast<size_t>(part));
}

}  // namespace reshard
