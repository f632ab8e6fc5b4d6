#include "state/ungathered.h"

#include <algorithm>

#include "base/text.h"
#include "state/names.h"

namespace reshard {
namespace {

/// Modules whose weight is a matrix in every model that uses these names.
constexpr std::string_view kMatrixModules =
    " embed_tokens word_embeddings tok_embeddings wte embed_in embed_out lm_head q_proj k_proj "
    "v_proj o_proj out_proj qkv_proj gate_proj up_proj down_proj gate_up_proj c_attn c_proj c_fc "
    "fc1 fc2 linear1 linear2 dense query key value query_key_value dense_h_to_4h dense_4h_to_h wq "
    "wk wv wo to_q to_k to_v lora_A lora_B ";

/// Stacked experts have such a name with no ".weight" after it.
bool is_matrix_name(const std::string& name) {
  const std::vector<std::string> parts = split(without_adapter_name(without_wrappers(name)), '.');
  if (parts.size() < 2) return false;
  const std::string& module = parts.end()[-2];
  if (parts.back() != "weight" && module != "experts") return false;
  return contains(kMatrixModules, formatted(" {} ", module == "experts" ? parts.back() : module));
}

bool is_readable_float(const Parameter& one) {
  return one.weight && one.weight->problem() == nullptr && is_floating(one.weight->dtype());
}

/// A layer that truly has no inputs or no outputs still has two axes.
bool is_empty_vector(const Parameter& one) {
  return is_readable_float(one) && one.weight->shape() == Dims{0};
}

bool is_flat_matrix(const Parameter& one) {
  return is_readable_float(one) && one.weight->rank() == 1 && is_matrix_name(one.name);
}

}  // namespace

void refuse_ungathered_weights(Checkpoint& checkpoint) {
  std::vector<Parameter>& parameters = checkpoint.parameters;
  const int64_t empty = std::ranges::count_if(parameters, is_empty_vector);
  const bool are_most_empty = empty > 1 && 2 * empty > std::ssize(parameters);
  // One name could be chance, unless a config says that this is such a model.
  const bool has_flat_pieces = std::ranges::count_if(parameters, is_flat_matrix) >
                               (checkpoint.side_file("config.json") ? 0 : 1);
  for (Parameter& one : parameters) {
    const bool is_empty = is_empty_vector(one) && (are_most_empty || one.name.ends_with("weight") ||
                                                   is_matrix_name(one.name));
    if (!is_empty && !(has_flat_pieces && is_flat_matrix(one))) continue;
    one.weight = Tensor::unreadable(
        one.weight->dtype(), one.weight->shape(),
        damaged(
            "{}: '{}' is {}, {}: the model was saved without gathering its weights from the ranks",
            checkpoint.origin.path, one.name, one.weight->describe(),
            is_empty ? "which is empty" : "and should be a matrix")
            .with_hint(message("use the run's sharded checkpoint, or save the gathered weights "
                               "again; {} leaves out a tensor that is meant to be so",
                               option::kExclude)));
  }
}

}  // namespace reshard
