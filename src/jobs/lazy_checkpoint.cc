#include "jobs/lazy_checkpoint.h"

#include <algorithm>

#include "jobs/select.h"
#include "models/parameters.h"
#include "models/tied_head.h"

namespace reshard {
namespace {

/// Weights that were trained in float32 are their own master copy.
std::vector<NamedTensor> master_of(const Checkpoint& checkpoint) {
  std::vector<NamedTensor> weights = checkpoint.master_weights();
  if (weights.empty() &&
      std::ranges::none_of(checkpoint.weights(), is_narrow_float, &NamedTensor::tensor)) {
    return checkpoint.weights();
  }
  return weights;
}

}  // namespace

LazyCheckpoint::LazyCheckpoint(const fs::path& path, SourceOptions options)
    // The caller may change its working folder between reads.
    : path_(path.empty() ? path : fs::absolute(path)), options_(std::move(options)) {
  if (!options_.shapes.empty()) options_.shapes = fs::absolute(options_.shapes);
  if (!options_.rules.empty()) options_.rules = fs::absolute(options_.rules);
  checkpoint_ = open({});
}

Checkpoint LazyCheckpoint::open(Wanted wanted) const {
  Checkpoint checkpoint = open_checkpoint(path_, options_, std::move(wanted));
  restore_tied_head(checkpoint);
  Job silent({});
  if (!checkpoint.parameters.empty()) select_parameters(checkpoint, {}, silent);
  return checkpoint;
}

Checkpoint LazyCheckpoint::whole(bool with_optimizer) const {
  return with_optimizer ? open({.optimizer = Wanted::Need::kYes}) : checkpoint_;
}

const LazyCheckpoint::Tensors& LazyCheckpoint::tensors(Part part) {
  const std::scoped_lock lock(mutex_);
  std::optional<Tensors>& known = parts_.at(static_cast<size_t>(part));
  if (known) return *known;
  Tensors tensors;
  switch (part) {
    case Part::kModel: tensors.in_order = checkpoint_.weights(); break;
    case Part::kMaster: tensors.in_order = master_of(open({.master = true})); break;
    case Part::kOptimizer:
      tensors.in_order = whole(/*with_optimizer=*/true).optimizer_state();
      break;
  }
  for (const auto& [name, tensor] : tensors.in_order) tensors.by_name.emplace(name, tensor);
  return known.emplace(std::move(tensors));
}

}  // namespace reshard
