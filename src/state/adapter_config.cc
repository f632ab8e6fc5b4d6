#include "state/adapter_config.h"

#include <algorithm>

#include "base/text.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/settings.h"

namespace reshard {
namespace {

using Modules = std::set<std::string>;

std::string module_of(std::string_view tensor) {
  const std::string name = base_name_of(tensor);
  return name.substr(0, name.rfind('.'));
}

std::string last_part_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }

/// peft finds a module by its whole path or by the end of that. The short form is taken only where
/// the model's other modules are known, and none of them ends alike.
std::vector<std::string> targets_for(const Modules& adapted, const Modules& all) {
  Modules of_others;
  for (const std::string& module : all) {
    if (!adapted.contains(module)) of_others.insert(last_part_of(module));
  }
  Modules targets;
  for (const std::string& module : adapted) {
    const bool is_unique = all.contains(module) && !of_others.contains(last_part_of(module));
    targets.insert(is_unique ? last_part_of(module) : module);
  }
  return {targets.begin(), targets.end()};
}

}  // namespace

std::optional<Document> adapter_config_for(const Checkpoint& run,
                                           std::span<const NamedTensor> weights,
                                           const Checkpoint* base) {
  const Settings recorded = json_beside(run, "lora_train_meta.json");
  const std::optional<int64_t> rank = recorded.count("r");
  if (!rank || recorded.number("lora_alpha").value_or(0) <= 0) return std::nullopt;

  Modules adapted;
  Modules saved_whole;
  Modules all;
  bool is_dora = false;
  for (const auto& [live_name, tensor] : weights) {
    const std::string name = without_adapter_name(live_name);
    if (contains(live_name, ".modules_to_save.")) {
      saved_whole.insert(module_of(name));
    } else if (name.ends_with(".lora_A.weight") || name.ends_with(".lora_embedding_A")) {
      // Adapted experts and a rank_pattern have other ranks, and need settings that are not known.
      if (tensor.rank() < 2 || tensor.shape()[0] != rank) return std::nullopt;
      adapted.insert(module_of(name));
    } else if (name.ends_with(".lora_magnitude_vector")) {
      is_dora = true;
    } else if (!is_added_by_adapter(name)) {
      all.insert(module_of(name));
    } else if (!name.ends_with(".lora_B.weight") && !name.ends_with(".lora_embedding_B")) {
      return std::nullopt;
    }
  }
  if (adapted.empty()) return std::nullopt;
  if (!holds_base_model(weights)) all.clear();
  for (const NamedTensor& weight : base != nullptr ? base->weights() : std::vector<NamedTensor>())
    all.insert(module_of(weight.name));

  const auto arena = std::make_shared<Arena>();
  const Value meta = arena->retain(recorded.document());
  const Value model_name =
      arena->retain(json_beside(run, "config.json").document()).get("_name_or_path");
  const std::vector<std::string> whole(saved_whole.begin(), saved_whole.end());
  return Document{arena,
                  arena->dict({{"peft_type", arena->string("LORA")},
                               {"task_type", meta.get("task_type")},
                               {"base_model_name_or_path", model_name},
                               {"r", meta.get("r")},
                               {"lora_alpha", meta.get("lora_alpha")},
                               {"target_modules", arena->strings(targets_for(adapted, all))},
                               {"modules_to_save", whole.empty() ? Value() : arena->strings(whole)},
                               {"use_dora", Arena::boolean(is_dora)},
                               {"bias", arena->string("none")}})};
}

}  // namespace reshard
