#include "jobs/check/damage.h"

#include <algorithm>

#include "base/text.h"
#include "containers/stored_files.h"
#include "engine/read/fetch.h"
#include "jobs/check/steps.h"
#include "state/adapter.h"
#include "state/names.h"

namespace reshard {
namespace {

/// Ranks that split a model by rows each have some rows of the embedding, so its full length shows
/// that none is missing.
bool has_whole_vocabulary(const Checkpoint& checkpoint) {
  const std::optional<int64_t> rows = embedding_rows_in(checkpoint.weights());
  return checkpoint.origin.format.is_one_tree && rows &&
         json_beside(checkpoint, "config.json").count("vocab_size") == rows;
}

std::optional<Error> rank_count_error(const Checkpoint& checkpoint,
                                      std::optional<int64_t> source_ranks) {
  const Origin& origin = checkpoint.origin;
  if (source_ranks && source_ranks != origin.ranks) {
    return Error(source_ranks > origin.ranks ? ErrorKind::kNotFound : ErrorKind::kUsage,
                 message("{}: it has the files of {}, and {} says {}", origin.path,
                         counted(origin.ranks, "rank"), option::kSourceRanks, *source_ranks));
  }
  if (source_ranks || !origin.may_lack_ranks || has_whole_vocabulary(checkpoint))
    return std::nullopt;
  return ambiguous("{}: it has the files of {}, and nothing in them shows that there were no more",
                   origin.path, counted(origin.ranks, "rank"))
      .with_hint(
          message("if that is how many saved it, pass {}", option::kSourceRanks(origin.ranks)));
}

std::optional<Error> mixed_steps_in(std::span<const Tensor> counters, const Context& context) {
  StepCounts counts;
  const auto count = [&](int64_t i, int /*worker*/) {
    try {
      counts.add(counters[i]);
    } catch (const Error& error) {
      // Whole weights can still be taken from beside a damaged optimizer.
      if (error.kind() == ErrorKind::kSystem) throw;
    }
  };
  const auto foresee = [&](int64_t i, Reads& reads) {
    if (counters[i].numel() == 1) reads.add(counters[i], 0, 1);
  };
  WorkerPool pool(context);
  run_reads({{{std::ssize(counters), count}, foresee}}, pool, {context.has_remote_store()});
  const std::optional<StepCounts::Mixture> mixture = counts.mixture("step");
  return mixture && !mixture->may_be_chance ? std::optional(mixture->error) : std::nullopt;
}

/// Modules whose weight is a matrix in every model that uses these names.
constexpr std::string_view kMatrixModules =
    " embed_tokens word_embeddings tok_embeddings wte embed_in embed_out lm_head q_proj k_proj "
    "v_proj o_proj out_proj qkv_proj gate_proj up_proj down_proj gate_up_proj c_attn c_proj c_fc "
    "fc1 fc2 linear1 linear2 dense query key value query_key_value dense_h_to_4h dense_4h_to_h wq "
    "wk wv wo to_q to_k to_v lora_A lora_B ";

/// Whether `name` is that of a matrix. Stacked experts have no ".weight" after the module's name.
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
  // One flat tensor with a matrix's name could be chance, unless there is a config.json.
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

std::vector<Error> find_damage(const Checkpoint& checkpoint, std::optional<int64_t> source_ranks) {
  std::vector<Error> errors = checkpoint.origin.damage;
  const auto add = [&](std::optional<Error> error) {
    if (error) errors.push_back(std::move(*error));
  };
  reading(checkpoint.origin.path, [&] {
    // A user who gives the number of ranks without need vouches that equal files are no mistake.
    const bool may_be_equal = source_ranks && !checkpoint.origin.may_lack_ranks;
    std::ranges::for_each(find_misplaced_ranks(checkpoint, may_be_equal), add);
    if (checkpoint.origin.files.size() > 1) {
      for (const std::vector<Tensor>& counters : checkpoint.step_counters)
        add(mixed_steps_in(counters, checkpoint.origin.path.context()));
    }
    add(rank_count_error(checkpoint, source_ranks));
  });
  return errors;
}

void require_undamaged(const Checkpoint& checkpoint, std::optional<int64_t> source_ranks) {
  const std::vector<Error> errors = find_damage(checkpoint, source_ranks);
  if (!errors.empty()) throw Error(errors[0]);
}

void require_sound_copies(const Plan& plan) {
  std::vector<Location> originals;
  for (const Output& output : plan.outputs) {
    if (may_hold_state(output.original)) originals.push_back(output.original);
  }
  for (const StoredFile& file : read_stored_files(originals, /*with_items=*/false)) {
    for (const Error& problem : file.problems) {
      if (problem.kind() == ErrorKind::kDamaged)
        throw problem.with_hint("restore this file, or move it away to do without it");
    }
  }
}

}  // namespace reshard
