// How AutoTP, DeepSpeed's own tensor parallelism, lays parameters out.
//
// It reorders the rows of fused weights, such as a QKV projection, by the class of the module that
// has them. Release 0.20 records the result in affine_map. Earlier releases record such a weight as
// if it were cut plainly, so for them only its name gives it away.
#pragma once

#include "formats/deepspeed/affine_map.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/patterns.h"

namespace reshard::deepspeed {

/// What a checkpoint's model file says about AutoTP.
class AutoTp {
 public:
  /// `parameters` may be those of the whole model or of one tensor rank.
  AutoTp(const Checkpoint& checkpoint, std::span<const Parameter> parameters);
  explicit AutoTp(const Checkpoint& checkpoint) : AutoTp(checkpoint, checkpoint.parameters) {}

  /// Whether the run used AutoTP. If it did not, no parameter has a map or a hidden layout.
  bool is_used() const { return is_used_; }
  /// The parameter's name in universal_checkpoint_info. Release 0.20 lists a tied weight only under
  /// its first name.
  std::string listed_name(const Parameter& parameter) const;

  /// The parameter's entry in affine_map, if it has one.
  std::optional<AffineMap> recorded_map(const Parameter& parameter) const;
  /// Whether AutoTP may have reordered the parameter, and nothing in the files says how.
  bool hides_layout(const Parameter& parameter) const;
  /// The recorded map of a parameter, or else the map that is known for its model, such as CodeGen.
  std::optional<AffineMap> map_for(const Parameter& parameter, const Dims& whole_shape,
                                   int64_t ranks) const;

  /// Makes universal_checkpoint_info for another degree, at which the recorded maps do not hold. A
  /// parameter that had a map, and matches none of `rules`, is marked as unsupported.
  Value info_without_maps(std::span<const Parameter> parameters, std::span<const Rule> rules,
                          Arena& arena) const;

 private:
  bool may_be_fused(const std::string& name) const;

  Settings info_;
  Value maps_;
  Patterns mapped_;
  Patterns unsupported_;
  Patterns replicated_;
  std::unordered_map<const void*, std::string> first_names_;
  bool is_used_ = false;
  /// Whether universal_checkpoint_info lists every parameter that is not cut plainly.
  bool is_complete_ = false;
  bool has_plain_qkv_ = false;
  bool is_codegen_ = false;
  bool is_yuan_ = false;
};

/// Joins the parameters that have a map, and returns them by name. A parameter with a hidden layout
/// is returned as unreadable. Parameters that match the user's `rules` are skipped.
std::unordered_map<std::string, Parameter> join_autotp_ranks(std::span<const Checkpoint> ranks,
                                                             std::span<const Rule> rules);

}  // namespace reshard::deepspeed
