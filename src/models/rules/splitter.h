// Cuts whole parameters into the shares of tensor-parallel ranks.
#pragma once

#include <functional>
#include <map>

#include "core/checkpoint.h"

namespace reshard {

/// Collects the counts that a degree must divide. If it does not, `finish` throws an error that
/// lists the degrees that would.
class DegreeCheck {
 public:
  DegreeCheck(OptionName option, int64_t degree) : option_(option), degree_(degree) {}

  /// `what` reads as "the 8 attention heads". A count of zero sets no limit.
  void must_divide(int64_t count, const Message& what);
  void must_divide_or_be_multiple_of(int64_t count, const Message& what);
  void finish(std::string_view where) const;

 private:
  OptionName option_;
  int64_t degree_;
  int64_t common_divisor_ = 0;
  int64_t divided_or_multiplied_ = 1;
  Message first_misfit_;
};

/// Throws unless `when_read`, the rules that a reader of the output will have, cover every tensor
/// of the model that is cut.
void require_joinable(const Checkpoint& model, std::span<const Rule> when_read);

class Splitter {
 public:
  explicit Splitter(const Checkpoint& checkpoint);

  /// Gives the first rule that matches the parameter, or null.
  const Rule* rule_for(const Parameter& parameter) const;
  /// Tells `degree` what `parts` must divide to cut the parameter. Throws if no rule covers it.
  void check(const Parameter& parameter, int64_t parts, DegreeCheck& degree) const;
  /// Gives the share of rank `part` of `parts`. Tied weights stay tied.
  Parameter share_of(const Parameter& parameter, int64_t part, int64_t parts);

 private:
  std::vector<Rule> rules_;
  std::string where_;
  /// Whether the source was cut too. Its reader has then shown each tensor without a rule to be
  /// whole.
  bool was_cut_;
  std::map<std::tuple<const void*, const Rule*, int64_t, int64_t>, Tensor> shares_;
};

}  // namespace reshard
