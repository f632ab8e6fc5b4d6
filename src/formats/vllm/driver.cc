#include "formats/vllm/driver.h"

#include <algorithm>

#include "base/text.h"
#include "containers/stored_files.h"
#include "formats/vllm/join.h"
#include "models/blocks/blocks.h"
#include "models/families/config.h"
#include "models/families/families.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

/// The pipeline stage, the tensor rank and the part that a file's name gives.
std::optional<Dims> worker_in(const std::string& name) {
  if (const auto numbers = match_numbered("model-rank-#-part-#.safetensors", name))
    return Dims{0, (*numbers)[0], (*numbers)[1]};
  return match_numbered("model-pp-#-tp-#-part-#.safetensors", name);
}

Error cannot_join(const Location& folder, std::string_view reason) {
  return unsupported(
             "{}: these are the files of vLLM's sharded_state, with each worker's share of the "
             "running "
             "model, and they cannot be joined, since {}",
             folder, reason)
      .with_hint("use the Hugging Face folder that vLLM loaded before it saved these");
}

Architecture model_beside(const Location& folder) {
  if (!is_file(folder / "config.json")) throw cannot_join(folder, "there is no config.json");
  const Settings config = Settings::from_json(folder / "config.json");
  if (config.has("quantization_config"))
    throw cannot_join(folder, "vLLM repacks quantized weights for its kernels");
  if (!has_known_vllm_layout(config.text("model_type")))
    throw cannot_join(folder,
                      formatted("its layout for '{}' is not known", config.text("model_type")));
  return architecture_in_config(config);
}

/// The scales of the KV cache, which are no part of the model.
bool is_of_attention_backend(const std::string& name) { return contains(name, ".self_attn.attn."); }

/// For each stage and each tensor, the shares by rank.
using Shares = std::map<std::pair<int64_t, std::string>, std::map<int64_t, vllm::Share>>;

Shares read_shares(const Location& folder, std::span<const std::string> names, Origin& origin) {
  Shares shares;
  for (const std::string& name : names) {
    const Dims worker = worker_in(name).value();
    if (worker[0] >= kMaxWorldSize || worker[1] >= kMaxWorldSize)
      throw damaged("{}: no job has so many ranks", folder / name);
    origin.files.push_back(folder / name);
    origin.degrees.pp = std::max(origin.degrees.pp.value_or(1), worker[0] + 1);
    origin.degrees.tp = std::max(origin.degrees.tp.value_or(1), worker[1] + 1);
    for (const Leaf& leaf : read_state_file(folder / name).leaves) {
      if (leaf.tensor() == nullptr) continue;
      auto& by_rank = shares[{worker[0], dotted(leaf.path)}];
      const auto [first, is_new] = by_rank.try_emplace(worker[1], *leaf.tensor(), folder / name);
      if (is_new) continue;
      throw damaged("{}: '{}' is also in {}", folder / name, dotted(leaf.path),
                    first->second.file.filename())
          .with_cause(Cause::kMixedSaves);
    }
  }
  origin.ranks = origin.degrees.pp.value() * origin.degrees.tp.value();
  return shares;
}

Checkpoint read_workers(const Location& folder, const std::vector<std::string>& names,
                        const ReadOptions& /*options*/) {
  Architecture model = model_beside(folder);
  Checkpoint checkpoint;
  const Shares shares = read_shares(folder, names, checkpoint.origin);
  std::vector<std::string> scales;
  std::set<std::string> joined;
  for (const auto& [key, by_rank] : shares) {
    const std::string& name = key.second;
    if (is_of_attention_backend(name)) {
      scales.push_back(name);
      continue;
    }
    if (std::ssize(by_rank) != checkpoint.origin.degrees.tp) {
      throw not_found("{}: only {} of vLLM's {} tensor ranks have '{}', so a file is missing",
                      folder, by_rank.size(), checkpoint.origin.degrees.tp.value(), name);
    }
    const auto all = mapped(by_rank, [](const auto& entry) { return entry.second; });
    std::vector<NamedTensor> wholes = vllm::join_shares(name, all, model);
    if (wholes.empty())
      throw cannot_join(folder, formatted("the layout of '{}' is not known", name));
    for (auto& [whole_name, tensor] : wholes) {
      // Of a tied weight's names, vLLM keeps the head's. The last stage has a copy of that weight.
      if (model.is_tied && whole_name == kHeadName) whole_name = kEmbeddingName;
      if (joined.insert(whole_name).second)
        checkpoint.parameters.push_back({.name = whole_name, .weight = tensor});
    }
  }
  checkpoint.notes.list("left out the scales of vLLM's KV cache", scales);
  reading(folder, [&] { check_shapes(checkpoint.parameters, model); });
  return checkpoint;
}

std::vector<Candidate> detect_vllm(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = kVllmFormat,
                      .detail = "vLLM, sharded_state",
                      .priority = Candidate::Priority::kSecondaryExport};
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members),
                       [](const std::string& name) { return worker_in(name).has_value(); });
  if (candidate.members.empty()) return {};
  candidate.read = std::bind_front(read_workers, folder.path, candidate.members);
  return {candidate};
}

}  // namespace

FormatDriver vllm_driver() { return {detect_vllm}; }

}  // namespace reshard
