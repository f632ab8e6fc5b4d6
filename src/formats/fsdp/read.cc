#include "containers/dcp/read.h"

#include <algorithm>
#include <unordered_set>

#include "containers/stored_files.h"
#include "containers/torch/rank_files.h"
#include "formats/fsdp/bitsandbytes.h"
#include "formats/fsdp/driver.h"
#include "formats/fsdp/dtensors.h"
#include "formats/fsdp/flat_params.h"
#include "formats/fsdp/saves.h"

namespace reshard {
namespace {

using Form = FsdpSave::Form;

RankFiles open_ranks(const FsdpSave& save) {
  return {[&](int64_t rank) { return save.path_of_rank(rank); }, save.least_ranks};
}

Origin origin_of(const RankFiles& ranks) {
  Origin origin{
      .ranks = std::ssize(ranks.files()), .degrees = ranks.degrees(), .files = ranks.files()};
  if (!origin.degrees.dp && ranks.files().size() == 1) origin.degrees = {.dp = 1, .tp = 1};
  return origin;
}

/// optimizer.state_dict() of FSDP1 holds each rank's flat pieces as plain tensors, with nothing to
/// say which parameters they are from. Pieces of equal size would pass for copies. Beside sharded
/// state, plain tensors are those of parameters that FSDP was told to ignore.
void refuse_raw_pieces(StateDict& leaves, const RankFiles& ranks) {
  if (std::ranges::any_of(ranks.items(), [](const auto& item) { return item.mesh.has_value(); }))
    return;
  for (size_t i = 0; i < leaves.size(); ++i) {
    const RankFiles::Item& item = ranks.items()[i];
    if (item.value || item.shape.empty() || ranks.files().size() == 1) continue;
    leaves[i].content = Tensor::unreadable(
        item.dtype, item.shape,
        unsupported(
            "{}: '{}' is one rank's piece of optimizer state, and nothing says where it belongs",
            ranks.files()[0], dotted(item.path))
            .with_hint(message("pass {} to convert, or save the optimizer with "
                               "FSDP.optim_state_dict or get_optimizer_state_dict",
                               option::kOptimizer(false))));
  }
}

/// Reads an optimizer in any form, or a model that is not saved for each rank.
DcpContents read_tree(const FsdpSave& save) {
  if (save.form == Form::kSharded) return read_dcp(save.path());
  if (save.form == Form::kFull)
    return {read_state_file(save.path()).leaves, {.has_model_order = true, .files = {save.path()}}};
  RankFiles ranks = open_ranks(save);
  DcpContents tree{ranks.join_all(), origin_of(ranks)};
  refuse_raw_pieces(tree.leaves, ranks);
  return tree;
}

/// FSDP shards every parameter, so what is not sharded beside them is a buffer.
void mark_buffers(Checkpoint& checkpoint, const RankFiles& ranks) {
  std::unordered_set<std::string> sharded;
  for (const RankFiles::Item& item : ranks.items()) {
    if (item.mesh) sharded.insert(dotted(item.path));
  }
  for (Parameter& parameter : checkpoint.parameters) {
    if (!sharded.empty() && !sharded.contains(parameter.name))
      parameter.kind = Parameter::Kind::kBuffer;
  }
}

Checkpoint read_model_ranks(const FsdpSave& model, const std::optional<FsdpSave>& optimizer,
                            const ReadOptions& options) {
  RankFiles ranks = open_ranks(model);
  Checkpoint checkpoint{.origin = origin_of(ranks)};
  if (!has_flat_params(ranks)) {
    checkpoint.origin.has_model_order = true;
    add_model_tree(checkpoint, ranks.join_all(), options.parts, model.path().string());
    mark_buffers(checkpoint, ranks);
    if (!ranks.first_dtensor().root.is_none())
      checkpoint.templates[kDTensorTemplate] = ranks.first_dtensor();
    return checkpoint;
  }

  checkpoint.origin.format = kFsdpLocalFormat;
  checkpoint.origin.detail = "FSDP, LOCAL_STATE_DICT";
  ParameterShapes shapes;
  if (!options.shapes.empty()) {
    shapes = read_shapes_file(options.shapes);
  } else if (optimizer && optimizer->form == Form::kSharded) {
    shapes = shapes_from_optimizer(read_dcp(optimizer->path()).leaves, optimizer->path());
    checkpoint.notes.add(
        formatted("took the parameters' names and shapes from {}; unless the files or config.json "
                  "name a tied weight twice, it has only its first name",
                  shapes.source));
  }
  add_model_tree(checkpoint, unflatten_params(ranks, shapes), options.parts, model.path().string());
  return checkpoint;
}

Checkpoint read_model(const FsdpSave& model, const ReadOptions& options) {
  DcpContents tree = read_tree(model);
  Checkpoint checkpoint{.origin = std::move(tree.origin), .notes = std::move(tree.notes)};
  add_model_tree(checkpoint, std::move(tree.leaves), options.parts, model.path().string());
  return checkpoint;
}

/// verl saves each rank's scheduler, which all share, together with that rank's RNG state.
void add_verl_extras(Checkpoint& checkpoint, const FsdpSave& model) {
  const Location path =
      model.folder / formatted("extra_state_world_size_{}_rank_0.pt", model.least_ranks);
  if (!is_file(path)) return;
  for (Leaf& leaf : read_state_file(path).leaves) {
    if (!leaf.path.empty() && leaf.path[0].text != "rng")
      checkpoint.extras.push_back(std::move(leaf));
  }
}

void add_optimizer(Checkpoint& checkpoint, const FsdpSave& optimizer, const PartsToRead& parts) {
  DcpContents tree = read_tree(optimizer);
  add_optimizer_tree(checkpoint, std::move(tree.leaves), parts, optimizer.path().string());
  refuse_ungathered_state(checkpoint, optimizer.path());
  append(checkpoint.origin.files, std::move(tree.origin.files));
  checkpoint.notes.add(tree.notes);
}

}  // namespace

Checkpoint read_fsdp(const FsdpSave& model, const std::optional<FsdpSave>& optimizer,
                     const ReadOptions& options) {
  Checkpoint checkpoint = model.form == Form::kPerRank ? read_model_ranks(model, optimizer, options)
                                                       : read_model(model, options);
  if (optimizer && should_read_optimizer_at(checkpoint, options.parts, optimizer->path())) {
    PartsToRead parts = options.parts;
    // verl always makes its optimizer from model.parameters().
    if (model.is_verl && parts.order == PartsToRead::Order::kUnknown)
      parts.order = PartsToRead::Order::kModelIfItFits;
    add_optimizer(checkpoint, *optimizer, parts);
  }
  if (model.is_verl && options.parts.optimizer != PartsToRead::Need::kNo)
    add_verl_extras(checkpoint, model);
  return checkpoint;
}

}  // namespace reshard
