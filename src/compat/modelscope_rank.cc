#include "compat/modelscope_rank.h"

#include "base/text.h"
#include "containers/torch/save.h"
#include "formats/modelscope/driver.h"
#include "jobs/check/damage.h"
#include "jobs/locate/read.h"
#include "models/megatron/names.h"
#include "models/rules/builtin.h"
#include "state/parameters.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

const Dims* live_shape(const LiveRank& live, const std::string& name) {
  for (const auto* shapes : {&live.parameters, &live.buffers}) {
    if (const auto found = shapes->find(name); found != shapes->end()) return &found->second;
  }
  return nullptr;
}

/// Rules for the tensors that have no built-in one. A shape cannot tell whether a weight is fused,
/// so one that differs from the file's must be marked by the live model.
RulesFile rules_from_model(const std::vector<Parameter>& share, const LiveRank& live, int64_t files,
                           const Location& where) {
  const std::vector<Rule> known = rules_for({}, share);
  // One rule for each cut, since tied names stay tied only under the same rule.
  std::map<std::pair<std::optional<size_t>, int64_t>, std::vector<std::string>> by_cut;
  std::vector<std::string> unmarked;
  for (const Parameter& parameter : share) {
    if (find_rule(known, parameter.name) != nullptr) continue;
    const Dims& saved = shape_of(parameter);
    const Dims* expected = live_shape(live, parameter.name);
    const auto cut = live.cuts.find(parameter.name);
    if (expected == nullptr || expected->size() != saved.size() || *expected == saved) {
      by_cut[{std::nullopt, 1}].push_back(as_glob(parameter.name));
    } else if (cut != live.cuts.end() && cut->second.axis < std::ssize(saved) &&
               cut->second.stride <= saved[cut->second.axis]) {
      by_cut[{cut->second.axis, cut->second.stride}].push_back(as_glob(parameter.name));
    } else {
      unmarked.push_back(parameter.name);
    }
  }
  if (!unmarked.empty()) {
    throw ambiguous("{}: no rule and no partition_dim of the model says how these are cut:", where)
        .with_details(unmarked)
        .with_hint(message("set partition_dim and partition_stride on these parameters, or use "
                           "`reshard convert` with {}",
                           option::kRules));
  }
  RulesFile inferred;
  for (auto& [cut, names] : by_cut)
    inferred.rules.push_back(
        {std::move(names), {.axis = cut.first, .sections = Dims(cut.second, 1)}});
  // The shapes are compared with the model's in the end, and so vouch for this count.
  if (name_scheme_of(share) == NameScheme::kUnknown) inferred.tensor_ranks = files;
  return inferred;
}

std::vector<std::string> rank_files_in(const Location& path) {
  std::vector<std::string> names = modelscope_rank_files(Folder::list(path));
  if (names.empty()) throw not_found("{}: it has no {}", path, modelscope_file_name(0));
  return names;
}

void require_live_shapes(std::span<const NamedTensor> weights, const LiveRank& live,
                         const Location& where) {
  std::map<std::string, Dims> missing = live.parameters;
  std::vector<std::string> problems;
  for (const auto& [name, tensor] : weights) {
    missing.erase(name);
    const Dims* expected = live_shape(live, name);
    if (expected != nullptr && *expected != tensor.shape()) {
      problems.push_back(formatted("'{}' would be {}, but the model has {}", name,
                                   to_string(tensor.shape()), to_string(*expected)));
    }
  }
  for (const auto& [name, shape] : missing) problems.push_back(formatted("'{}' is missing", name));
  if (problems.empty()) return;
  throw usage_error("{}: cut for {}, it does not fit the model:", where,
                    counted(live.world_size, "rank"))
      .with_details(problems)
      .with_hint("the last ranks' files may be missing");
}

/// Copies this rank's file, for a source with as many ranks. Rank 0 also copies the side files.
Plan copy_plan(const Location& folder, const LiveRank& live, Job& job) {
  WritePlan copies;
  if (live.rank == 0) carry_side_files({.side_files = side_files_in(folder)}, {}, copies);
  job.report(copies.notes);
  copies.plan.outputs.push_back(copy_of(folder / modelscope_file_name(live.rank)));
  return std::move(copies.plan);
}

/// A GPT-MoE may have more ranks than tensor ranks, since the others share the experts out. Only
/// its shapes tell how many. The first ranks write the files, each those of all experts.
JobReport write_moe_rank(Checkpoint source, const LiveRank& live, const Location& target,
                         Job& job) {
  int64_t ranks = live.world_size;
  bool are_cut = false;
  for (const Parameter& whole : source.parameters) {
    const Dims* own = live_shape(live, whole.name);
    if (own == nullptr || own->size() != 2 || own->at(1) == 0 || shape_of(whole).size() != 2)
      continue;
    if (whole.name.ends_with("attention.dense.weight"))
      ranks = std::max<int64_t>(shape_of(whole)[1] / own->at(1), 1);
    are_cut = are_cut || (contains(whole.name, ".deepspeed_experts.") && *own != shape_of(whole));
  }
  set_expert_rules(source, are_cut);
  const std::vector<NamedTensor> weights =
      modelscope_rank_weights(source, live.rank % ranks, ranks);
  require_live_shapes(weights, live, source.origin.path);
  if (live.rank >= ranks) return {};
  const Plan plan{moe_rank_files(source, weights, live.rank, "")};
  job.execute(plan, [&] {
    return Destination{.displaced = files_destination(target, plan).displaced, .is_forced = true};
  });
  return job.commit(std::ssize(weights));
}

}  // namespace

JobReport write_modelscope_rank(const Location& checkpoint, const Location& out,
                                const LiveRank& live) {
  if (live.rank < 0 || live.rank >= live.world_size)
    throw usage_error("RANK is {}, and WORLD_SIZE is {}", live.rank, live.world_size);
  const Location folder = is_folder(checkpoint / "model") ? checkpoint / "model" : checkpoint;
  const std::vector<std::string> names = rank_files_in(folder);
  // Ranks beyond the source's would replace no file, but their new files would spoil it.
  if (is_same_file(out, folder)) {
    throw already_exists("{}: it is the checkpoint, which is never changed", out)
        .with_hint("write somewhere else");
  }
  TorchFile first(folder / names[0]);
  const int64_t files = modelscope_rank_of(names.back()).value_or(0) + 1;
  const std::vector<Parameter> share = modelscope_share(first);
  const RulesFile inferred = rules_from_model(share, live, files, folder);
  Checkpoint source = read_modelscope(folder, names, checkpoint, {.rules = inferred});
  source.origin.format = kModelScopeFormat;
  source.origin.detail = "ModelScope";
  source.origin.may_lack_ranks = false;  // The live model's shapes settle that.
  require_undamaged(source, std::nullopt);

  const Location target = resolved_output(out);
  Job job(target);
  job.add_source(source);
  if (has_name_with(source.parameters, ".deepspeed_experts."))
    return write_moe_rank(std::move(source), live, target, job);
  const bool is_copy = source.origin.ranks == live.world_size;
  const std::vector<NamedTensor> weights =
      is_copy ? Checkpoint{.parameters = share}.weights()
              : modelscope_rank_weights(source, live.rank, live.world_size);
  require_live_shapes(weights, live, folder);
  if (const Location stale = target / modelscope_file_name(live.world_size); is_present(stale)) {
    throw already_exists("{}: it is from more ranks, and would be read with the new files", stale)
        .with_hint("write somewhere else");
  }
  const Plan plan =
      is_copy ? copy_plan(folder, live, job)
              : Plan{{Output::of(modelscope_file_name(live.rank), lay_out_torch_save(weights))}};
  job.execute(plan, [&] {
    return Destination{.displaced = files_destination(target, plan).displaced, .is_forced = true};
  });
  return job.commit(std::ssize(weights));
}

}  // namespace reshard
