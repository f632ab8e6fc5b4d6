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

class AutoTp {
 public:
  /// `parameters` may be whole, or one tensor rank's.
  AutoTp(const Settings& model_file, std::span<const Parameter> parameters);

  /// Whether the run used AutoTP. If not, it has no maps and hides nothing.
  bool is_used() const { return is_used_; }
  /// The name that universal_checkpoint_info has for it. Release 0.20 lists only the first name of
  /// a tied weight.
  std::string listed_name(const Parameter& parameter) const;

  std::optional<AffineMap> recorded_map(const Parameter& parameter) const;
  /// Whether nothing in the files tells how its shards are laid out.
  bool hides_layout(const Parameter& parameter) const;
  /// The recorded map, or else the one that a known model has for a parameter of `whole_shape`.
  std::optional<AffineMap> map_for(const Parameter& parameter, const Dims& whole_shape,
                                   int64_t ranks) const;

  /// universal_checkpoint_info for another degree, where the recorded maps do not hold. A
  /// parameter that only its map described, and none of `rules`, is marked as unsupported.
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
  /// Whether the info tells of every parameter that is not cut plainly.
  bool is_complete_ = false;
  bool has_plain_qkv_ = false;
  bool is_codegen_ = false;
  bool is_yuan_ = false;
};

/// Joins the parameters that have a map, by their names. One whose layout is hidden comes back
/// unreadable. Those that the user's `rules` match are left to them.
std::unordered_map<std::string, Parameter> join_autotp_ranks(std::span<const Checkpoint> ranks,
                                                             std::span<const Rule> rules);

}  // namespace reshard::deepspeed
