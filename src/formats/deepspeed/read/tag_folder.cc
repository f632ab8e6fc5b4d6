#include <algorithm>

#include "base/text.h"
#include "formats/deepspeed/affine_map.h"
#include "formats/deepspeed/float32.h"
#include "formats/deepspeed/read/read.h"
#include "formats/deepspeed/unknown_layout.h"
#include "state/parameters.h"
#include "state/unknown_keys.h"

namespace reshard::deepspeed {
namespace {

Degrees degrees_in(const Settings& first, const TagFolder& tag) {
  const int64_t model_ranks = first.count("mp_world_size").value_or(1);
  int64_t by_layers = 1;
  for (const LayerName& layer : tag.layers())
    by_layers = std::max(by_layers, layer.tensor_rank.value_or(0) + 1);
  // Before release 0.20, Ulysses records its sequence ranks as the tp_degree of one model rank.
  const std::optional<int64_t> recorded =
      model_ranks > 1 ? first.section("checkpoint_parallel_dimensions").count("tp_degree")
                      : std::nullopt;
  const int64_t tp = recorded.value_or(first.has("module") ? model_ranks : by_layers);
  if (model_ranks % tp != 0)
    throw Malformed("{} tensor ranks do not divide its mp_world_size of {}", tp, model_ranks);
  return {.dp = first.count("dp_world_size").value_or(1), .tp = tp, .pp = model_ranks / tp};
}

std::string detail_of(const Settings& first, const TagFolder& tag) {
  const auto stage =
      static_cast<int>(std::clamp(zero_config(first).number("stage").value_or(0), 0.0, 3.0));
  if (tag.is_universal()) return "DeepSpeed, Universal";
  return stage == 0 && !tag.is_stage3()
             ? "DeepSpeed"
             : formatted("DeepSpeed, ZeRO stage {}", tag.is_stage3() ? 3 : stage);
}

std::optional<int64_t> expert_degree_of(const Optimizer& optimizer) {
  int64_t degree = 1;
  for (const OptimizerGroup& group : optimizer.groups)
    degree = std::max(degree, expert_ranks_of(group.settings.root));
  return degree > 1 ? std::optional(degree) : std::nullopt;
}

bool keeps_ranks_apart(const PartsToRead& parts, const Degrees& own, const TagFolder& tag) {
  return parts.kept_degrees && !tag.is_universal() &&
         parts.kept_degrees->tp.value_or(*own.tp) == own.tp &&
         parts.kept_degrees->pp.value_or(*own.pp) == own.pp;
}

/// Throws if no sampled weight is its rounded master copy. The model file and the optimizer's files
/// have no counter in common, so only their values can show that they are from different saves.
void require_same_save(const Checkpoint& rank) {
  if (unknown_key_in(rank) || zenflow_in(model_file_of(rank))) return;
  constexpr int kSamples = 4;
  int sampled = 0;
  for (const Parameter& one : rank.parameters) {
    if (!one.weight || !one.master || one.weight->numel() == 0 || sampled == kSamples) continue;
    if (rounds_to(*one.master, *one.weight)) return;
    ++sampled;
  }
  if (sampled == 0) return;
  throw damaged(
      "{}: its weights are not the rounded master weights of the *_optim_states.pt files, as if "
      "those were from another step",
      rank.origin.path)
      .with_cause(Cause::kMixedSaves);
}

/// Throws if the weights of the first model file are not from the optimizer's save. An optimizer
/// that cannot be read proves nothing, so its errors are ignored.
void compare_with_masters(const TagFolder& tag, const TorchFile& first_file) {
  try {
    require_same_save(read_model_rank(tag, 0, first_file, true));
  } catch (const Error& error) {
    if (error.cause() == Cause::kMixedSaves) throw;
  }
}

/// Makes all that came from optimizer files of an unknown layout unreadable. Files with an unknown
/// key can still be copied if the ranks stay apart.
void refuse_unknown_layouts(std::span<Checkpoint> ranks, const TagFolder& tag, bool stay_apart) {
  for (Checkpoint& rank : ranks) {
    std::optional<Error> problem = zenflow_in(model_file_of(rank));
    if (!problem && !stay_apart) problem = unknown_key_in(rank);
    for (Parameter& one : rank.parameters) {
      if (!problem || !one.master) continue;
      make_state_unreadable(one, *problem);
      // In stage 3 the weights come from the optimizer's files too.
      if (tag.is_stage3() && one.weight)
        one.weight = Tensor::unreadable(one.weight->dtype(), one.weight->shape(), *problem);
    }
  }
}

void assemble_ranks(std::vector<Checkpoint> ranks, const TagFolder& tag, const PartsToRead& parts,
                    Checkpoint& whole) {
  whole.templates = ranks[0].templates;
  whole.extras = ranks[0].extras;
  for (const Checkpoint& rank : ranks)
    std::ranges::copy(rank.origin.files, std::back_inserter(whole.origin.files));
  const bool is_pipeline = !model_file_of(whole).has("module");
  const bool stay_apart = keeps_ranks_apart(parts, whole.origin.degrees, tag);
  refuse_unknown_layouts(ranks, tag, stay_apart);
  for (Checkpoint& rank : ranks) {
    if (rank.optimizer) restore_group_order(rank.optimizer->groups, model_file_of(rank));
  }
  if (ranks.size() == 1 && !is_pipeline && !(stay_apart && unknown_key_in(ranks[0]))) {
    whole.parameters = std::move(ranks[0].parameters);
    whole.optimizer = std::move(ranks[0].optimizer);
    append(whole.rules, join_rules(whole, whole.parameters));
  } else if (stay_apart) {
    whole.parameters = ranks[0].parameters;
    whole.optimizer = ranks[0].optimizer;
    whole.model_ranks = std::move(ranks);
  } else {
    join_model_ranks(ranks, whole.origin.degrees.tp.value_or(1), whole);
    if (is_pipeline) match_tied_layers(whole);
  }
}

void note_absent_files(const Settings& first, bool has_state, Checkpoint& whole) {
  if (!has_state && first.has("param_shapes"))
    whole.notes.add("it has no *_optim_states.pt files; the model file has the weights whole");
  if (!first.has("module") && !first.has("param_shapes")) {
    whole.notes.warn(
        "without ZeRO a pipeline does not list its layers, so a lost layer file would go "
        "unnoticed");
  }
}

/// Before release 0.20, Twin-Flow and SuperOffload step some sub-groups in an optimizer that they
/// do not save.
void warn_of_lost_moments(const Settings& first, Checkpoint& whole) {
  const Settings offload = zero_config(first).section("offload_optimizer");
  if (!first.is_set("global_steps") ||
      (offload.number("ratio").value_or(1) >= 1 && !offload.is_set("super_offload")))
    return;
  std::vector<std::string> names;
  for (const Parameter& one : whole.parameters) {
    if (!one.optimizer_name.empty() && one.slots.empty()) names.push_back(one.optimizer_name);
  }
  if (names.empty()) return;
  whole.notes.warn(
      formatted("DeepSpeed did not save the moments that Twin-Flow or SuperOffload kept for {}",
                abridged(names)));
}

/// The step in the model file, if it differs from the one in the folder's name. A job may choose
/// any tag, so that is only a reason to suspect mixed saves.
std::optional<int64_t> step_unlike_tag(const Settings& model_file, const Location& folder) {
  const auto named = match_numbered("global_step#", own_name(folder));
  const Value steps = model_file.get("global_steps");
  const bool differs =
      named && steps.is(Value::Kind::kInteger) && steps.integer() != named->front();
  return differs ? std::optional(steps.integer()) : std::nullopt;
}

bool has_stage0_optimizer(const Settings& first, const Folder& folder) {
  return (first.has("optimizer") || folder.has("expp_rank_0_mp_rank_00_optim_states.pt")) &&
         !first.has("param_shapes");
}

void require_weights_in_model_files(const TagFolder& tag) {
  if (!tag.is_stage3()) return;
  throw not_found(
      "{}: its *_optim_states.pt files are missing, and in ZeRO stage 3 only they hold the weights",
      tag.path());
}

}  // namespace

Checkpoint read_tag_folder(const Folder& folder, const ReadOptions& options) {
  const TagFolder tag(folder);
  const TorchFile first_file(tag.model_file(0));
  const Settings first(first_file.keep(first_file.root()), first_file.name());
  const Degrees degrees = degrees_in(first, tag);
  const int64_t data_ranks = partition_ranks(first);
  const int64_t tensor_ranks = degrees.tp.value_or(1);
  const int64_t model_ranks = tensor_ranks * degrees.pp.value_or(1);
  Checkpoint whole{.rules = options.rules.rules,
                   .origin = {.detail = detail_of(first, tag),
                              .path = folder.path,
                              .ranks = data_ranks * model_ranks,
                              .degrees = degrees}};

  const bool has_state = tag.has_optimizer_files() || tag.is_universal();
  const bool has_plain_state = !has_state && has_stage0_optimizer(first, folder);
  const bool reads_state =
      (has_state || has_plain_state) && should_read_masters_at(whole, options.parts, folder.path);
  if (!has_state) require_weights_in_model_files(tag);
  note_absent_files(first, has_state, whole);
  whole.origin.files =
      tag.rank_files(model_ranks, data_ranks,
                     has_state && !tag.is_universal() && (reads_state || tag.is_stage3()));

  std::vector<Checkpoint> ranks;
  for (int64_t rank = 0; rank < model_ranks; ++rank)
    ranks.push_back(read_model_rank(tag, rank, first_file, reads_state));
  if (!first.has("module") && !(tag.is_universal() && tag.layers().empty()))
    add_layer_weights(tag, tensor_ranks, ranks);
  if (reads_state && !tag.is_stage3()) std::ranges::for_each(ranks, require_same_save);
  const std::optional<int64_t> odd_step = step_unlike_tag(first, folder.path);
  if (odd_step && !reads_state && tag.has_optimizer_files() && !tag.is_stage3())
    compare_with_masters(tag, first_file);
  if (model_ranks == 1 && !tag.is_stage3() && first.has("module") && !first.has("num_experts"))
    whole.origin.tree_file = first_file.path();
  if (tag.is_universal() && reads_state) add_universal_groups(tag, ranks);
  assemble_ranks(std::move(ranks), tag, options.parts, whole);
  if (tag.is_universal()) add_universal_state(tag, reads_state, whole);
  if (tag.is_stage3() && reads_state) warn_of_lost_moments(first, whole);
  if (has_plain_state && reads_state) add_stage0_optimizer(tag, options.parts, whole);
  if (odd_step)
    whole.origin.flaws.push_back(
        ambiguous("whether the model files are of this save: they record step {}", *odd_step));
  if (whole.optimizer) whole.origin.degrees.ep = expert_degree_of(*whole.optimizer);
  return whole;
}

}  // namespace reshard::deepspeed
