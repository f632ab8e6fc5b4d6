#include "transforms/cast.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "models/precision.h"
#include "models/transformers/live_model.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

using Kind = CastPolicy::Kind;
using Renamer = std::function<std::string(const std::string&)>;

void require_floating(const Message& subject, DType dtype) {
  if (is_floating(dtype)) return;
  throw usage_error("{} must be a floating type, and {} is not one that can be cast to", subject,
                    name_of(dtype));
}

/// Whether a parameter's optimizer state is quantized to 8 bits.
bool has_codes(std::span<const NamedTensor> slots) {
  return std::ranges::any_of(slots, [](const NamedTensor& slot) {
    return slot.tensor.rank() > 0 && width_of(slot.tensor.dtype()) == 1;
  });
}

class Caster {
 public:
  Caster(Checkpoint& checkpoint, const Selection& selection, const CastPolicy& policy,
         const Renamer& new_name)
      : checkpoint_(checkpoint),
        selection_(selection),
        kind_(policy.kind),
        has_one_dtype_(policy.has_one_dtype),
        new_name_(new_name) {
    if (kind_ == Kind::kEverything) return;
    const Settings config = transformers::config_of(checkpoint, policy.base);
    float32_.emplace(checkpoint, config);
    if (ties_head(config.document().root)) {
      for (const Parameter& one : checkpoint.parameters) {
        if (is_head(one.name) || is_input_embedding(one.name))
          tied_by_config_.insert(tied_by_config_.end(), {one.name, new_name(one.name)});
      }
    }
    quantized_ = quantized_tensors(checkpoint.weights());
  }

  void run() {
    // The copy keeps the stored tensors alive, so that no new one takes the identity of an old one.
    const std::vector<Parameter> stored = checkpoint_.parameters;
    std::unordered_map<const void*, std::vector<Parameter*>> tied;
    for (Parameter& parameter : checkpoint_.parameters) {
      if (parameter.weight) tied[parameter.weight->identity()].push_back(&parameter);
    }
    for (Parameter& parameter : checkpoint_.parameters) {
      if (const auto owners =
              tied.extract(parameter.weight ? parameter.weight->identity() : nullptr))
        cast_weight(owners.mapped());
      if (!parameter.weight && parameter.master && kind_ == Kind::kEverything && selection_.dtype)
        parameter.master = parameter.master->cast(*selection_.dtype);
      const bool is_quantized = kind_ != Kind::kEverything && has_codes(parameter.slots);
      for (NamedTensor& slot : parameter.slots)
        cast_slot(parameter.optimizer_name, slot, is_quantized);
    }
    report();
  }

 private:
  /// The type of the first glob that matches one of `names`. For optimizer state, `owners` are the
  /// names of its weight: a glob that picks some weights, such as "*norm*", skips their state.
  std::optional<DType> override_for(std::span<const std::string> names,
                                    std::span<const std::string> owners = {}) {
    std::optional<DType> first;
    for (const auto& [glob, dtype] : selection_.dtype_of) {
      const auto matches = std::bind_front(matches_glob, glob);
      if (std::ranges::none_of(names, matches) ||
          (glob != "*" && std::ranges::any_of(owners, matches)))
        continue;
      matched_globs_.insert(glob);
      first = first.value_or(dtype);
    }
    return first;
  }

  Tensor cast(const Tensor& tensor, DType dtype, const std::string& name) const {
    if (tensor.dtype() == dtype) return tensor;
    if (&tensor.unrounded() != &tensor) return tensor.rounded(dtype, name);
    return kind_ == Kind::kEverything ? tensor.cast(dtype) : tensor.checked_cast(dtype, name);
  }

  /// Casts one weight. `owners` are all parameters that share it, and they go on sharing it.
  void cast_weight(std::span<Parameter* const> owners) {
    std::vector<std::string> names;
    for (const Parameter* owner : owners)
      names.insert(names.end(), {owner->name, new_name_(owner->name)});
    if (std::ranges::count(tied_by_config_, names[0]) > 0) names = tied_by_config_;
    const std::optional<DType> chosen = override_for(names);
    const std::optional<DType> dtype = chosen ? chosen : selection_.dtype;
    const Parameter first = *owners[0];
    const Tensor& weight = first.weight.value();
    if (!dtype || !is_floating(weight.dtype())) return;
    if (quantized_.contains(first.name)) {
      if (dtype != weight.dtype()) keep_quantized(*owners[0], *dtype, chosen.has_value());
      return;
    }
    if (!chosen && must_stay(first, *dtype)) return;

    const auto trained =
        std::ranges::find_if(owners, [](const Parameter* one) { return one->master.has_value(); });
    // Without its optimizer a model gets the same narrow weights, whether masters were read or not.
    const bool follows_master = kind_ != Kind::kEverything && trained != owners.end() &&
                                dtype != weight.dtype() &&
                                (checkpoint_.optimizer || width_of(*dtype) >= 4);
    const Tensor result =
        cast(follows_master ? (*trained)->master.value() : weight, *dtype, first.name);
    for (Parameter* owner : owners) {
      owner->master = master_after_cast(*owner, *dtype);
      owner->weight = result;
    }
  }

  std::optional<Tensor> master_after_cast(const Parameter& one, DType dtype) const {
    const Tensor& weight = one.weight.value();
    if (kind_ == Kind::kEverything)
      return one.master ? std::optional(one.master->cast(dtype)) : std::nullopt;
    if (kind_ == Kind::kWeights || (!checkpoint_.optimizer && dtype != weight.dtype()))
      return std::nullopt;
    const bool needs_one = !one.master && !one.optimizer_name.empty() && width_of(dtype) < 4;
    return needs_one ? weight.cast(DType::kFloat32) : one.master;
  }

  bool must_stay(const Parameter& parameter, DType dtype) {
    if (kind_ == Kind::kMixedPrecision && parameter.kind == Parameter::Kind::kBuffer) return true;
    if (kind_ == Kind::kEverything || width_of(dtype) >= 4 ||
        width_of(parameter.weight.value().dtype()) < 4 || !float32_.value().has(parameter, dtype))
      return false;
    kept_float32_.push_back(parameter.name);
    return true;
  }

  /// A layer with integer codes is no floating tensor to a user, so a cast of all weights skips it.
  /// Any other cast is refused, since the right result would be the dequantized weight.
  void keep_quantized(Parameter& parameter, DType dtype, bool is_asked_by_name) {
    const NamedTensor& codes = quantized_.at(parameter.name);
    const bool is_float8 = is_floating(codes.tensor.dtype()) && width_of(codes.tensor.dtype()) == 1;
    if (!is_asked_by_name && !(is_float8 && codes.name == parameter.name)) {
      kept_quantized_.push_back(parameter.name);
      return;
    }
    parameter.weight = refused_cast(parameter.weight.value(), dtype, parameter.name);
  }

  /// A tensor that throws only when it is read, so that a filter can still leave it out.
  Tensor refused_cast(const Tensor& tensor, DType dtype, const std::string& name) const {
    return Tensor::unreadable(
        dtype, tensor.shape(),
        unsupported(
            "{}: '{}' belongs to a quantized tensor, whose codes and scales cannot be cast apart",
            checkpoint_.origin.path, name)
            .with_hint(message("leave out {}, and name only what is not quantized in {}",
                               option::kDtype, option::kDtypeOf)));
  }

  /// Casts one slot of optimizer state. It is narrowed only if a glob asks for that, since small
  /// moments would round to zero. A step is never cast, since a narrow type cannot count.
  void cast_slot(const std::string& owner, NamedTensor& slot, bool is_quantized) {
    const DType stored = slot.tensor.dtype();
    if (slot.name == "step" || !is_floating(stored)) return;
    const std::string name = slot_name(owner, slot.name);
    std::optional<DType> dtype =
        override_for(std::array{name, slot_name(new_name_(owner), slot.name)},
                     std::array{owner, new_name_(owner)});
    if (!dtype && selection_.dtype && selection_.dtype != stored) {
      const bool is_wider =
          width_of(*selection_.dtype) > std::max<int64_t>(width_of(stored), 2) && !is_quantized;
      if (is_wider || kind_ == Kind::kEverything) dtype = selection_.dtype;
      has_kept_moments_ = has_kept_moments_ || !dtype;
    }
    if (dtype.value_or(stored) == stored) return;
    slot.tensor = is_quantized ? refused_cast(slot.tensor, dtype.value(), name)
                               : cast(slot.tensor, dtype.value(), name);
    if (checkpoint_.optimizer) checkpoint_.optimizer->as_saved.clear();
  }

  void report() {
    Notes& notes = checkpoint_.notes;
    const auto suggesting = [&](Message fact, const Message& remedy) {
      if (!has_one_dtype_) fact += remedy;
      return fact;
    };
    notes.list(suggesting("kept in float32, as the framework does",
                          message(" ({} casts them)", option::kDtypeOf)),
               kept_float32_);
    notes.list("did not cast what belongs to quantized layers", kept_quantized_);
    if (has_kept_moments_)
      notes.add(
          suggesting("the optimizer's state keeps its type",
                     message(" ({} casts it)", option::kDtypeOf(std::pair("state.*", "TYPE")))));
    for (const DTypeOverride& one : selection_.dtype_of) {
      if (!matched_globs_.contains(one.glob))
        notes.warn(message("{} '{}' matched no name", option::kDtypeOf, one.glob));
    }
  }

  Checkpoint& checkpoint_;
  const Selection& selection_;
  Kind kind_;
  bool has_one_dtype_;
  const Renamer& new_name_;
  std::optional<Float32Tensors> float32_;
  /// The names of the head and the embedding, if they are one weight that may be stored twice.
  std::vector<std::string> tied_by_config_;
  std::unordered_map<std::string, NamedTensor> quantized_;
  std::set<std::string> matched_globs_;
  std::vector<std::string> kept_float32_;
  std::vector<std::string> kept_quantized_;
  bool has_kept_moments_ = false;
};

}  // namespace

void cast_checkpoint(Checkpoint& checkpoint, const Selection& selection, const CastPolicy& policy,
                     const Renamer& new_name) {
  if (!asks_for_cast(selection)) return;
  if (selection.dtype) require_floating(option::kDtype(), *selection.dtype);
  for (const DTypeOverride& one : selection.dtype_of)
    require_floating(message("the type in {}", option::kDtypeOf), one.dtype);
  Caster(checkpoint, selection, policy, new_name).run();
}

}  // namespace reshard
