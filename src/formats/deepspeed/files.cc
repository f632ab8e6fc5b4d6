#include "formats/deepspeed/files.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "storage/input_file.h"

namespace reshard::deepspeed {
namespace {

constexpr std::string_view kStage3Pattern = "zero_pp_rank_#_mp_rank_#_model_states.pt";
constexpr std::string_view kOptimizerPattern = "zero_pp_rank_#_mp_rank_#_optim_states.pt";

std::optional<std::string> optimizer_prefix_of(std::string_view name) {
  for (const char* prefix : {"", "bf16_", "fp16_"}) {
    if (match_numbered(formatted("{}{}", prefix, kOptimizerPattern), name)) return prefix;
  }
  return std::nullopt;
}

/// The number of Ulysses sequence ranks, or 1. With Ulysses, MM is R modulo that number. With
/// tensor parallelism, each R occurs with every MM.
int64_t sequence_ranks_in(std::span<const std::string> names) {
  std::vector<std::vector<int64_t>> ranks;
  int64_t count = 1;
  for (const std::string& name : names) {
    const std::optional<std::string> prefix = optimizer_prefix_of(name);
    const auto numbers = match_numbered(
        prefix ? formatted("{}{}", *prefix, kOptimizerPattern) : std::string(kStage3Pattern), name);
    if (numbers)
      count = std::max(count, std::min(ranks.emplace_back(*numbers)[1], kMaxWorldSize) + 1);
  }
  const auto is_in_sequence = [&](const auto& rank) { return rank[1] == rank[0] % count; };
  return std::ranges::all_of(ranks, is_in_sequence) ? count : 1;
}

}  // namespace

std::string RankName::model_file() const {
  return formatted("{}mp_rank_{:02}_model_states.pt",
                   data_rank ? formatted("zero_pp_rank_{}_", *data_rank) : "", model_rank);
}

std::string RankName::optimizer_file(std::string_view prefix) const {
  return formatted("{}zero_pp_rank_{}_mp_rank_{:02}_optim_states.pt", prefix, data_rank.value_or(0),
                   model_rank);
}

std::optional<LayerName> LayerName::parse(std::string_view name) {
  auto numbers = match_numbered("layer_#-model_states.pt", name);
  if (!numbers) numbers = match_numbered("layer_#-model_#-model_states.pt", name);
  if (!numbers || std::ranges::max(*numbers) > kMaxWorldSize) return std::nullopt;
  return LayerName{numbers->front(),
                   numbers->size() > 1 ? std::optional(numbers->back()) : std::nullopt};
}

std::string LayerName::file() const {
  return formatted("layer_{:02}{}-model_states.pt", layer,
                   tensor_rank ? formatted("-model_{:02}", *tensor_rank) : "");
}

std::string expert_file(int64_t layer, int64_t expert, int64_t model_rank) {
  return formatted("layer_{}_expert_{}_mp_rank_{:02}_model_states.pt", layer, expert, model_rank);
}

bool is_model_file(std::string_view name) {
  return match_numbered("mp_rank_#_model_states.pt", name) || match_numbered(kStage3Pattern, name);
}

bool is_deepspeed_file(std::string_view name) {
  return is_model_file(name) || optimizer_prefix_of(name) || LayerName::parse(name) ||
         match_numbered("layer_#_expert_#_mp_rank_#_model_states.pt", name) ||
         match_numbered("expp_rank_#_mp_rank_#_optim_states.pt", name) ||
         is_one_of(name, {"zero", "offloaded_tensors"});
}

TagFolder::TagFolder(Folder folder)
    : folder_(std::move(folder)), sequence_ranks_(sequence_ranks_in(folder_.names)) {
  if (folder_.has("offloaded_tensors")) {
    throw unsupported("{}: the optimizer was offloaded to NVMe, whose files cannot be read",
                      (folder_ / "offloaded_tensors"))
        .with_hint("load it with DeepSpeed, and save it again without offload to nvme");
  }
  for (const std::string& name : folder_.names) {
    is_stage3_ = is_stage3_ || match_numbered(kStage3Pattern, name);
    if (!prefix_) prefix_ = optimizer_prefix_of(name);
    if (const std::optional<LayerName> layer = LayerName::parse(name)) layers_.push_back(*layer);
  }
}

RankName TagFolder::name_of(int64_t model_rank, int64_t data_rank) const {
  return {model_rank == 0 ? data_rank % sequence_ranks_ : model_rank, data_rank};
}

Location TagFolder::model_file(int64_t model_rank, int64_t data_rank) const {
  return folder_ /
         (is_stage3_ ? name_of(model_rank, data_rank) : RankName{model_rank}).model_file();
}

Location TagFolder::optimizer_file(int64_t model_rank, int64_t data_rank) const {
  return folder_ / name_of(model_rank, data_rank).optimizer_file(prefix_.value_or(""));
}

std::vector<Location> TagFolder::rank_files(int64_t model_ranks, int64_t data_ranks,
                                            bool with_optimizer) const {
  if (model_ranks > kMaxWorldSize / data_ranks)
    throw Malformed("it claims more than {} ranks", kMaxWorldSize);
  std::vector<Location> files;
  for (int64_t model_rank = 0; model_rank < model_ranks; ++model_rank) {
    for (int64_t data_rank = 0; data_rank < data_ranks; ++data_rank) {
      if (is_stage3_ || data_rank == 0) files.push_back(model_file(model_rank, data_rank));
      if (with_optimizer) files.push_back(optimizer_file(model_rank, data_rank));
    }
  }

  std::set<std::string> expected;
  for (const Location& file : files) expected.insert(file.filename());
  std::vector<std::string> surplus;
  std::ranges::copy_if(folder_.names, std::back_inserter(surplus), [&](const std::string& name) {
    return (is_model_file(name) || (with_optimizer && optimizer_prefix_of(name))) &&
           !expected.contains(name);
  });
  try {
    require_files(files, path().string());
  } catch (const Error& missing) {
    std::vector<std::string> lines = missing.details();
    for (const std::string& name : surplus)
      lines.push_back(formatted("(and {} is surplus)", folder_ / name));
    throw missing.with_details(lines);
  }
  if (surplus.empty()) return files;
  throw damaged(
      "{}: it was saved by {} × {} data- and model-parallel ranks, which did not write these:",
      path(), data_ranks, model_ranks)
      .with_details(surplus)
      .with_cause(Cause::kMixedSaves);
}

}  // namespace reshard::deepspeed
