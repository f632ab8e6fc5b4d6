#include <algorithm>

#include "base/text.h"
#include "formats/modelscope/driver.h"
#include "models/rules/builtin.h"
#include "models/rules/joiner.h"

namespace reshard {
namespace {

/// The key of the state dict in a file. It is empty if the file is the state dict itself.
std::string_view weights_key_of(Value root) {
  for (const std::string_view key : {"module", "model"}) {
    if (root.get(key).is_mapping()) return key;
  }
  return "";
}

std::optional<int64_t> ranks_in_configuration(const Location& home) {
  if (!is_file(home / "configuration.json")) return std::nullopt;
  const Settings section = Settings::from_json(home / "configuration.json").section("megatron");
  const std::optional<int64_t> of_files = section.count("checkpoint_tensor_model_parallel_size");
  return of_files ? of_files : section.count("tensor_model_parallel_size");
}

/// The number of tensor ranks. The shapes of a known model are trusted over configuration.json,
/// which conversions leave stale.
int64_t count_ranks(TorchFile& first, int64_t files, const Location& home, const RulesFile& rules,
                    Checkpoint& checkpoint) {
  const std::vector<Parameter> share = modelscope_share(first);
  std::optional<int64_t> ranks = rules.tensor_ranks;
  if (!ranks) ranks = Settings(first.keep(first.root()), first.name()).count("mp_world_size");
  if (ranks) return *ranks;
  const int64_t by_shapes = tensor_ranks_of(share, files, std::nullopt, checkpoint);
  const bool is_in_doubt =
      checkpoint.origin.may_lack_ranks || name_scheme_of(share) == NameScheme::kUnknown;
  const std::optional<int64_t> configured =
      is_in_doubt ? ranks_in_configuration(home) : std::nullopt;
  if (configured) checkpoint.origin.may_lack_ranks = false;
  return configured.value_or(by_shapes);
}

void add_trainer_fields(const TorchFile& first, const ReadOptions& options,
                        Checkpoint& checkpoint) {
  const std::string_view weights_key = weights_key_of(first.root());
  if (weights_key.empty()) return;
  checkpoint.origin.weights_key = {{std::string(weights_key)}};
  const bool has_optimizer = !first.root().get("optimizer").is_none();
  checkpoint.extras = first.entries_except([&](std::string_view key) {
    return key == weights_key || (has_optimizer && key == "optimizer");
  });
  if (has_optimizer && should_read_masters_at(checkpoint, options.parts, first.path())) {
    throw unsupported("{}: its optimizer's state has no names, and cannot be placed", first.name())
        .with_cause(Cause::kUnreadableOptimizer);
  }
}

}  // namespace

std::string modelscope_file_name(int64_t rank) {
  return formatted("mp_rank_{:02}_model_states.pt", rank);
}

std::optional<int64_t> modelscope_rank_of(std::string_view file_name) {
  const auto numbers = match_numbered("mp_rank_#_model_states.pt", file_name);
  return numbers && numbers->front() <= UINT16_MAX ? std::optional(numbers->front()) : std::nullopt;
}

bool is_expert_file(std::string_view file_name) {
  return match_numbered("layer_#_expert_#_mp_rank_#_model_states.pt", file_name).has_value();
}

void refuse_expert_files(const Folder& folder) {
  const auto name = std::ranges::find_if(folder.names, is_expert_file);
  if (name == folder.names.end()) return;
  throw unsupported("{}: the expert files of ModelScope's GPT-MoE cannot be read",
                    (folder / *name));
}

std::vector<Parameter> modelscope_share(TorchFile& file) {
  return reading(file.name(), [&] {
    const std::string_view key = weights_key_of(file.root());
    std::vector<Parameter> share;
    for (auto& [name, tensor] : file.tensors_in(key.empty() ? file.root() : file.root().at(key)))
      share.push_back({.name = std::move(name), .weight = tensor});
    return share;
  });
}

Checkpoint read_modelscope(const Location& folder, const std::vector<std::string>& names,
                           const Location& home, const ReadOptions& options) {
  Checkpoint checkpoint{.rules = options.rules.rules, .origin = {.path = folder}};
  TorchFile first(folder / names[0]);
  const int64_t files = modelscope_rank_of(names.back()).value_or(0) + 1;
  const int64_t ranks = count_ranks(first, files, home, options.rules, checkpoint);
  checkpoint.origin.ranks = ranks;
  checkpoint.origin.degrees = {.tp = ranks};
  checkpoint.origin.files = tensor_rank_files(folder, ranks, files, modelscope_file_name);
  if (ranks == 1) checkpoint.origin.tree_file = first.path();
  add_trainer_fields(first, options, checkpoint);
  Joiner joiner;
  Prefetcher<TorchFile> opened = open_torch_files(folder.context(), checkpoint.origin.files);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    TorchFile file = opened.next();
    for (const std::string_view key : {"iteration", "global_steps"}) {
      if (file.root().find(key) && first.root().find(key)) require_same_number({key}, file, first);
    }
    for (Parameter& share : modelscope_share(file))
      joiner.add(std::move(share), rank, ranks, file.name());
  }
  joiner.join_into(checkpoint,
                   reading(first.name(), [&] { return rules_for(checkpoint, joiner.samples()); }));
  return checkpoint;
}

}  // namespace reshard
