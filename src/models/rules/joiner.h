// Makes whole parameters from the shares of model-parallel ranks.
#pragma once

#include <map>
#include <unordered_map>

#include "core/checkpoint.h"

namespace reshard {

class Joiner {
 public:
  /// Takes part `part` of `parts`, from the file `where`. A part that comes again is a copy, which
  /// must be equal; it may come without the optimizer's state.
  void add(Parameter share, int64_t part, int64_t parts, const std::string& where);

  /// Gives the first share of each parameter.
  std::vector<Parameter> samples() const;

  /// Appends the whole parameters in the order in which they first came. A tensor without a rule
  /// can be read only if all ranks have the same values, and those are not one constant.
  void join_into(Checkpoint& checkpoint, std::span<const Rule> rules);

 private:
  struct Held {
    int64_t part = 0;
    Tensor tensor;
    std::string where;
  };
  struct Shares {
    Parameter first;
    int64_t parts = 1;
    std::vector<Held> weights, masters;
    std::map<std::string, std::vector<Held>> slots;
  };

  /// Tells whether equal values on all ranks prove that a parameter was not cut.
  struct ReplicaEvidence {
    std::string name;
    /// One tensor rank's weight. It is unset if there is only one such rank.
    std::optional<Tensor> share;
  };

  Tensor join(const ReplicaEvidence& evidence, std::vector<Held> held, int64_t parts,
              const Rule* rule);
  static Tensor join_by_cut(std::span<const Held> held, int64_t parts, const Cut& cut);
  static Tensor if_all_equal(const ReplicaEvidence& evidence, std::vector<Held> held);

  std::vector<Shares> shares_;
  std::unordered_map<std::string, size_t> positions_;
  /// The joins made so far. Tied names get the same result, and so stay tied.
  std::map<std::pair<const Rule*, std::vector<const void*>>, Tensor> joined_;
};

/// Gives the number of tensor ranks. Counting the files would not show that the last ones are gone,
/// so it is `recorded` if that is set, and otherwise what the shapes show. If they show none,
/// it gives `files`, the number of rank files, and marks the checkpoint as one that may lack ranks.
int64_t tensor_ranks_of(std::span<const Parameter> share, int64_t files,
                        std::optional<int64_t> recorded, Checkpoint& checkpoint);

/// Gives the files of `ranks` ranks. Throws if one is missing, or if more than those were `found`.
std::vector<Location> tensor_rank_files(const Location& folder, int64_t ranks, int64_t found,
                                        std::string (*name_of_rank)(int64_t));

}  // namespace reshard
