// What a checkpoint is and holds, from its metadata.
#pragma once

#include <map>

#include "jobs/inspect/digest.h"
#include "jobs/inspect/rank_map.h"
#include "jobs/locate/locate.h"

namespace reshard {

struct Inspection {
  struct Amount {
    int64_t tensors = 0;
    int64_t elements = 0;
    int64_t size_bytes = 0;
  };
  struct Listed {
    NamedTensor named;
    /// The first name of the same weight, if this is another.
    std::string tied_to;
  };
  /// A tied weight counts as a tensor under each name, but its elements and bytes count once.
  struct Part {
    std::string name;
    Amount total;
    std::map<DType, Amount> by_dtype;
    std::vector<Listed> tensors;
    /// Only if it was asked for, since it takes the header of every piece.
    std::optional<RankMap> map;
  };

  Origin origin;
  std::optional<int64_t> step;
  /// The elements of the model's weights.
  int64_t parameters = 0;
  std::vector<Part> parts;
  std::vector<std::string> extra_keys;
  std::vector<fs::path> side_files;
  std::vector<Note> notes;
  /// What a framework would import and perhaps call on loading it, beyond the usual; with one of
  /// the files that name each.
  std::map<std::string, fs::path> unknown_globals;
  /// Only if the caller adds them.
  std::vector<PartDigest> digests;
};

/// The partition rules that apply to it, as a file for --rules.
std::string inspect_rules(const fs::path& checkpoint, const SourceOptions& options);

Inspection inspect(const fs::path& checkpoint, const SourceOptions& options, bool with_map = false);

}  // namespace reshard
