#include "jobs/modelscope_rank.h"

#include <algorithm>

#include "containers/torch/save.h"
#include "core/text.h"
#include "formats/modelscope/read.h"
#include "formats/modelscope/write.h"
#include "formats/side_files.h"
#include "jobs/locate.h"
#include "models/parameters.h"
#include "models/rules/builtin.h"

namespace reshard {
namespace {

const Dims* live_shape(const LiveRank& live, const std::string& name) {
  for (const auto* shapes : {&live.parameters, &live.buffers}) {
    if (const auto found = shapes->find(name); found != shapes->end()) return &found->second;
  }
  return nullptr;
}

/// A tensor without a rule is cut along the first axis on which the model differs from the file.
RulesFile rules_from_shapes(const std::vector<Parameter>& share, const LiveRank& live,
                            int64_t files) {
  const std::vector<Rule> known = rules_for({}, share);
  // One rule for each axis, since tied names stay tied only under the same rule.
  std::map<std::optional<size_t>, std::vector<std::string>> by_axis;
  for (const Parameter& parameter : share) {
    if (find_rule(known, parameter.name) != nullptr) continue;
    const Dims& saved = shape_of(parameter);
    const Dims* wanted = live_shape(live, parameter.name);
    std::optional<size_t> axis;
    if (wanted != nullptr && wanted->size() == saved.size() && *wanted != saved)
      axis = std::ranges::mismatch(saved, *wanted).in1 - saved.begin();
    by_axis[axis].push_back(as_glob(parameter.name));
  }
  RulesFile inferred;
  for (auto& [axis, names] : by_axis) inferred.rules.push_back({std::move(names), {.axis = axis}});
  // The shapes are compared with the model's in the end, and so vouch for this count.
  if (family_of(share) == Family::kUnknown) inferred.tensor_ranks = files;
  return inferred;
}

void warn_of_guesses(const RulesFile& inferred, Job& job) {
  std::vector<std::string> names;
  for (const Rule& rule : inferred.rules) {
    if (rule.cut.axis) names.insert(names.end(), rule.patterns.begin(), rule.patterns.end());
  }
  if (names.empty()) return;
  job.warn(formatted(
      "no rule is known for these, so their shapes gave the axis: {}; that is wrong for a fused "
      "weight such as [Q; K; V], which needs `reshard convert --rules FILE`",
      abridged(names)));
}

std::vector<std::string> rank_files_in(const fs::path& path) {
  const Folder folder = Folder::list(path);
  refuse_expert_files(folder);
  std::vector<std::string> names = folder.names;
  std::erase_if(names, [](const std::string& name) { return !modelscope_rank_of(name); });
  if (names.empty()) throw not_found("{}: it has no {}", path.string(), modelscope_file_name(0));
  return names;
}

void require_live_shapes(std::span<const NamedTensor> weights, const LiveRank& live,
                         const fs::path& where) {
  std::map<std::string, Dims> missing = live.parameters;
  std::vector<std::string> problems;
  for (const auto& [name, tensor] : weights) {
    missing.erase(name);
    const Dims* wanted = live_shape(live, name);
    if (wanted != nullptr && *wanted != tensor.shape()) {
      problems.push_back(formatted("'{}' would be {}, but the model has {}", name,
                                   to_string(tensor.shape()), to_string(*wanted)));
    }
  }
  for (const auto& [name, shape] : missing) problems.push_back(formatted("'{}' is missing", name));
  if (problems.empty()) return;
  throw usage_error("{}: cut for {}, it does not fit the model:", where.string(),
                    counted(live.world_size, "rank"))
      .with_details(std::move(problems))
      .with_hint("the last ranks' files may be missing");
}

/// For equal degrees. The first rank also takes the folder's other files.
Plan copy_plan(const fs::path& folder, const LiveRank& live) {
  Plan plan;
  for (const fs::path& file : live.rank == 0 ? side_files_in(folder) : std::vector<fs::path>())
    plan.outputs.push_back(copy_of(file));
  plan.outputs.push_back(copy_of(folder / modelscope_file_name(live.rank)));
  return plan;
}

}  // namespace

JobReport write_modelscope_rank(const fs::path& checkpoint, const fs::path& out,
                                const LiveRank& live, JobSettings settings) {
  if (live.rank < 0 || live.rank >= live.world_size)
    throw usage_error("RANK is {}, and WORLD_SIZE is {}", live.rank, live.world_size);
  const fs::path folder = is_folder(checkpoint / "model") ? checkpoint / "model" : checkpoint;
  const std::vector<std::string> names = rank_files_in(folder);
  // Ranks beyond the source's would replace nothing, and yet spoil it.
  if (is_same_file(out, folder)) {
    throw already_exists("{}: it is the checkpoint, which is never changed", out.string())
        .with_hint("write somewhere else");
  }
  TorchFile first(folder / names[0]);
  const int64_t files = modelscope_rank_of(names.back()).value_or(0) + 1;
  const std::vector<Parameter> share = modelscope_share(first);
  const RulesFile inferred = rules_from_shapes(share, live, files);
  Checkpoint source = read_modelscope(folder, names, checkpoint, {.rules = inferred});
  source.origin.format = "modelscope";
  source.origin.detail = "ModelScope";

  settings.force = true;
  Job job(settings);
  job.introduce(source);
  const bool is_copy = source.origin.ranks == live.world_size;
  const std::vector<NamedTensor> weights =
      is_copy ? Checkpoint{.parameters = share}.weights()
              : modelscope_rank_weights(source, live.rank, live.world_size);
  require_live_shapes(weights, live, folder);
  warn_of_guesses(inferred, job);
  if (const fs::path stale = out / modelscope_file_name(live.world_size); is_present(stale))
    job.warn(stale.string() + " is from more ranks, and does not belong with the new files");
  const Plan plan =
      is_copy ? copy_plan(folder, live)
              : Plan{{Output::of(modelscope_file_name(live.rank), lay_out_torch_save(weights))}};
  job.write(plan, [&] {
    Destination destination{.folder = resolved_output(out)};
    for (const Output& output : plan.outputs) {
      if (is_present(destination.folder / output.name))
        destination.displaced.push_back(output.name);
    }
    return destination;
  });
  return std::move(job).finish(std::ssize(weights));
}

}  // namespace reshard
