#include "jobs/check/damage.h"

#include <algorithm>

#include "base/text.h"
#include "containers/stored_files.h"
#include "jobs/check/rank_files.h"
#include "jobs/check/steps.h"
#include "state/adapter.h"
#include "storage/files.h"

namespace reshard {
namespace {

/// Ranks that split a model by rows each have some rows of the embedding, so its full length shows
/// that none is missing.
bool has_whole_vocabulary(const Checkpoint& checkpoint) {
  const std::optional<Location> config = checkpoint.side_file("config.json");
  const std::optional<int64_t> rows = embedding_rows_in(checkpoint.weights());
  return checkpoint.origin.format.is_one_tree && config && rows &&
         Settings::from_json(*config).count("vocab_size") == rows;
}

std::optional<Error> doubt_of_ranks(const Checkpoint& checkpoint,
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

std::optional<Error> mixed_steps_in(std::span<const Tensor> counters) {
  StepCounts counts;
  for (const Tensor& counter : counters) {
    try {
      counts.add(counter);
    } catch (const Error&) {
      continue;  // Whole weights can still be taken from beside a damaged optimizer.
    }
  }
  const std::optional<StepCounts::Mixture> mixture = counts.mixture("step");
  return mixture && !mixture->may_be_chance ? std::optional(mixture->error) : std::nullopt;
}

}  // namespace

std::vector<Error> find_damage(const Checkpoint& checkpoint, std::optional<int64_t> source_ranks) {
  std::vector<Error> errors = checkpoint.origin.damage;
  const auto add = [&](std::optional<Error> error) {
    if (error) errors.push_back(std::move(*error));
  };
  reading(checkpoint.origin.path, [&] {
    // Where the count is needed in any case, giving it says nothing about equal files.
    const bool may_be_equal = source_ranks && !checkpoint.origin.may_lack_ranks;
    std::ranges::for_each(find_misplaced_ranks(checkpoint, may_be_equal), add);
    if (checkpoint.origin.files.size() > 1) {
      for (const std::vector<Tensor>& counters : checkpoint.step_counters)
        add(mixed_steps_in(counters));
    }
    add(doubt_of_ranks(checkpoint, source_ranks));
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
