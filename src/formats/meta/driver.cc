#include "formats/meta/driver.h"

#include <algorithm>

#include "base/text.h"
#include "containers/torch/file.h"
#include "models/rules/builtin.h"
#include "models/rules/joiner.h"
#include "state/parameters.h"

namespace reshard {
namespace {

std::string file_name(int64_t rank) { return formatted("consolidated.{:02}.pth", rank); }

std::optional<int64_t> rank_of(std::string_view name) {
  const auto numbers = match_numbered("consolidated.#.pth", name);
  return numbers && numbers->front() <= UINT16_MAX ? std::optional(numbers->front()) : std::nullopt;
}

std::vector<Parameter> share_in(TorchFile file) {
  std::vector<Parameter> share;
  for (auto& [name, tensor] : reading(file.name(), [&] { return file.tensors_in(file.root()); }))
    share.push_back({.name = std::move(name), .weight = tensor});
  return share;
}

int64_t length_of(std::span<const Parameter> parameters, std::string_view name, size_t axis) {
  const Parameter* parameter = find_parameter(parameters, name);
  return parameter != nullptr && axis < shape_of(*parameter).size() ? shape_of(*parameter)[axis]
                                                                    : 0;
}

/// With more ranks than key heads, as in the 405B model, several ranks have the same head.
void require_distinct_keys(const Checkpoint& checkpoint, const Settings& params) {
  const std::optional<int64_t> heads = params.count("n_heads");
  const int64_t queries = length_of(checkpoint.parameters, "layers.0.attention.wq.weight", 0);
  const int64_t keys = length_of(checkpoint.parameters, "layers.0.attention.wk.weight", 0);
  if (!heads || keys <= queries / *heads * params.count("n_kv_heads").value_or(*heads)) return;
  throw unsupported(
      "{}: the ranks' 'layers.0.attention.wk.weight' add up to {} rows, more than "
      "n_kv_heads allows: they repeat heads, which cannot be undone",
      params.where(), keys);
}

Checkpoint read(const Location& folder, const std::vector<std::string>& names,
                const ReadOptions& options) {
  Checkpoint checkpoint{.rules = options.rules.rules, .origin = {.path = folder}};
  const Settings params = is_file(folder / "params.json")
                              ? Settings::from_json(folder / "params.json")
                              : Settings({}, folder.string());
  const std::vector<Parameter> first = share_in(TorchFile(folder / names[0]));
  std::optional<int64_t> recorded = options.rules.tensor_ranks;
  const int64_t own_queries = length_of(first, "layers.0.attention.wq.weight", 0);
  if (!recorded && params.has("head_dim") && own_queries > 0)
    recorded = std::clamp<int64_t>(
        params.required_count("n_heads") * params.required_count("head_dim") / own_queries, 1,
        UINT16_MAX);
  const int64_t files = rank_of(names.back()).value_or(0) + 1;
  const int64_t ranks = tensor_ranks_of(first, files, recorded, checkpoint);
  checkpoint.origin.ranks = ranks;
  checkpoint.origin.degrees = {.tp = ranks};
  checkpoint.origin.files = tensor_rank_files(folder, ranks, files, file_name);
  // Once it is joined, the embedding no longer shows how it was cut.
  checkpoint.rules = rules_for(checkpoint, first);

  Joiner joiner;
  Prefetcher<TorchFile> opened = open_torch_files(folder.context(), checkpoint.origin.files);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const Location& path = checkpoint.origin.files[rank];
    for (Parameter& share : share_in(opened.next()))
      joiner.add(std::move(share), rank, ranks, path.string());
  }
  joiner.join_into(checkpoint, checkpoint.rules);
  require_distinct_keys(checkpoint, params);
  return checkpoint;
}

std::vector<Candidate> detect_meta(const Folder& folder) {
  // Hugging Face repositories often have these files too, and their own files are then preferred.
  Candidate candidate{.path = folder.path,
                      .format = kMetaFormat,
                      .detail = "Meta",
                      .priority = Candidate::Priority::kSecondaryExport};
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members),
                       [](const std::string& name) { return rank_of(name).has_value(); });
  if (candidate.members.empty()) return {};
  candidate.read = std::bind_front(read, folder.path, candidate.members);
  return {candidate};
}

}  // namespace

FormatDriver meta_driver() { return {detect_meta}; }

}  // namespace reshard
