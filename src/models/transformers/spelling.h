// Takes a model's parameters from the names in its files to its live names, and back.
//
// A checkpoint may be spelled either way, or partly so: the live names of transformers 4 are mostly
// those in files. So each rule of the table is tried on its own, and a Spelling records the
// outcome.
#pragma once

#include "models/transformers/model.h"

namespace reshard::transformers {

/// Says for each rule whether a checkpoint follows its side for files or its live side. A rule that
/// is not listed is written as save_pretrained writes it.
class Spelling {
 public:
  /// The rule by which a base model's tensors lack the prefix that a head gives them.
  static constexpr std::string_view kWithoutBasePrefix{};

  /// Records what was seen of a rule. If both of its sides were seen, that for files counts.
  void saw(std::string_view rule, bool is_as_in_files);
  void set(std::string_view rule, bool is_as_in_files);
  bool is_as_in_files(std::string_view rule, bool if_unlisted = false) const;

  /// Whether no name had to change to become a live one.
  bool is_live() const;
  /// Records all that was seen in another checkpoint.
  void merge(const Spelling& other);
  /// Only the rules that were seen as in files.
  Spelling without_live_rules() const;

  /// Why some tensors were left as the files have them. Lost tensors are errors of the kind
  /// kDamaged. All others stop only a job that needs the live tensors.
  std::vector<Error> problems;

 private:
  std::map<std::string, bool, std::less<>> rules_;
};

/// Gives the parameters their live names and shapes, and tells how they were spelled. Names in the
/// optimizer stay as they are. Without `adds_base_prefix`, a base model's names keep lacking it.
Spelling to_live(const Model& model, std::vector<Parameter>& parameters,
                 bool adds_base_prefix = true);

/// Gives live parameters the names and the shapes of `spelling`. Throws if a tensor is missing that
/// the files fuse with others. Returns the quantized tensors that had to keep their shapes.
std::vector<std::string> to_files(const Model& model, std::vector<Parameter>& parameters,
                                  const Spelling& spelling);

}  // namespace reshard::transformers
