#include "jobs/lazy_checkpoint.h"

#include <algorithm>

#include "engine/read/replicas.h"
#include "state/parameters.h"
#include "transforms/common_form.h"
#include "transforms/select.h"

namespace reshard {
namespace {

/// Weights that were trained in float32 are their own master copy.
std::vector<NamedTensor> master_of(const Checkpoint& checkpoint) {
  std::vector<NamedTensor> masters = checkpoint.master_weights();
  std::vector<NamedTensor> weights = checkpoint.weights();
  const bool are_wide = std::ranges::none_of(weights, is_narrow_float, &NamedTensor::tensor);
  return masters.empty() && are_wide ? weights : masters;
}

}  // namespace

LazyCheckpoint::LazyCheckpoint(const Location& path, const SourceOptions& options)
    : located_(locate(absolute(path), options)),
      options_(read_options(path.context(), options, {})) {
  checkpoint_ = open(PartsToRead::Need::kNo);
  watch_.add(checkpoint_.origin.files);
}

Checkpoint LazyCheckpoint::open(PartsToRead::Need optimizer, bool with_masters) const {
  watch_.require_unchanged();
  ReadOptions options = options_;
  options.parts.optimizer = optimizer;
  options.parts.master = with_masters;
  Checkpoint checkpoint = read_checked(located_, options);
  if (checkpoint.parameters.empty()) return checkpoint;
  return select_parameters(std::move(checkpoint), {});
}

Checkpoint LazyCheckpoint::whole(bool with_optimizer) const {
  return with_optimizer ? open(PartsToRead::Need::kYes) : checkpoint_;
}

const LazyCheckpoint::Tensors& LazyCheckpoint::tensors(Part part) {
  const std::scoped_lock lock(mutex_);
  std::optional<Tensors>& known = parts_.at(static_cast<size_t>(part));
  if (known) return *known;
  Tensors tensors;
  tensors.in_order = with_replicas_checked(
      part == Part::kMaster ? master_of(open(PartsToRead::Need::kNo, /*with_masters=*/true))
                            : tensors_of(whole(part == Part::kOptimizer), part));
  for (const auto& [name, tensor] : tensors.in_order) tensors.by_name.emplace(name, tensor);
  return known.emplace(std::move(tensors));
}

}  // namespace reshard
