#include "models/adapter_base.h"

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "base/text.h"
#include "engine/read/replicas.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/parameters.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

/// Removes the base's tensors that `is_wanted` rejects. One that the optimizer has trained stays.
void keep_of_base(Checkpoint& model, const std::function<bool(const std::string&)>& is_wanted,
                  Notes& notes) {
  std::unordered_set<std::string> repeated;
  for (const Parameter& one : model.parameters) {
    if (repeats_embedding_tokens(one.name, model)) repeated.insert(one.name);
  }
  std::vector<std::string> left_out;
  std::erase_if(model.parameters, [&](const Parameter& one) {
    const std::string name = without_wrappers(one.name);
    const bool is_adapters = (saved_adapter_name(name) && !repeated.contains(one.name)) ||
                             name.starts_with("prompt_encoder.");
    const bool stays = !one.weight || !one.slots.empty() || is_adapters || is_wanted(name);
    if (!stays) left_out.push_back(one.name);
    return !stays;
  });
  if (left_out.empty()) return;
  notes.add(formatted("left out {} of the base model, which the adapter's save does not have",
                      counted(std::ssize(left_out), "tensor")),
            left_out);
}

}  // namespace

std::string common_adapter_name(std::string_view name) {
  return without_adapter_name(without_wrappers(name));
}

bool repeats_embedding_tokens(const std::string& name, const Checkpoint& model) {
  constexpr std::string_view kTokens = ".token_adapter.trainable_tokens_delta";
  const Parameter* head = contains(name, formatted("lm_head{}", kTokens))
                              ? find_parameter(model.parameters, name)
                              : nullptr;
  return head != nullptr && head->weight &&
         std::ranges::any_of(model.parameters, [&](const Parameter& other) {
           return other.weight && &other != head && contains(other.name, kTokens) &&
                  are_identical(*other.weight, *head->weight);
         });
}

void leave_out_base_model(Checkpoint& model, const Checkpoint& save, Notes& notes) {
  const std::vector<NamedTensor> own = model.weights();
  const std::vector<NamedTensor> saved = save.weights();
  if (!is_adapter(own) || live_adapters_in(own).empty() || !is_adapter(saved) ||
      holds_base_model(saved))
    return;
  const bool is_whole = holds_base_model(own);
  const auto is_live = [](const NamedTensor& weight) {
    return without_adapter_name(weight.name) != weight.name;
  };
  if (!is_whole && std::ranges::any_of(saved, is_live)) return;
  std::unordered_set<std::string> names;
  for (const NamedTensor& weight : saved) names.insert(common_adapter_name(weight.name));
  // Without the rest of the base, a bias is there because it was trained.
  const auto is_wanted = [&](const std::string& name) {
    return names.contains(name) || (!is_whole && name.ends_with(".bias"));
  };
  keep_of_base(model, is_wanted, notes);
}

void leave_out_base_remnants(Checkpoint& model, Notes& notes) {
  const bool has_embeddings = embedding_rows_in(model.weights()).has_value();
  const auto is_wanted = [&](const std::string& name) {
    return name.ends_with(".bias") || contains(name, ".base_layer.") ||
           (has_embeddings && may_be_tied(name));
  };
  keep_of_base(model, is_wanted, notes);
}

}  // namespace reshard
