// What `inspect`, `verify` and `diff` find. docs/command.md describes the same as JSON.
#pragma once

#include "reshard/error.h"
#include "reshard/options.h"

namespace reshard {

struct TensorInfo {
  std::string name;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
};

/// The numbers of ranks in each kind of parallelism. Each is unset where the files do not tell.
struct Degrees {
  std::optional<int64_t> dp, tp, pp, ep;
  /// The number of virtual stages on each rank, and the tensor-parallel degree of the experts.
  std::optional<int64_t> vpp, etp;
};

/// Which file holds which part of a model.
struct RankMap {
  /// A layer, or neighbouring layers that the same files hold.
  struct Row {
    std::string first;
    std::string last;
    int64_t tensors = 0;
    int64_t size_bytes = 0;
    /// How many of those bytes each of `files` has. Of several copies, only the first counts.
    std::vector<int64_t> bytes_in_files;
  };

  std::vector<std::string> files;
  std::vector<Row> rows;
};

/// Fingerprints that depend on the values alone. docs/reliability.md defines them.
struct PartDigest {
  Part part = Part::kModel;
  std::string digest;
  /// Each tensor's digest, by its name.
  std::map<std::string, std::string> tensors;
};

struct Inspection {
  /// A tied weight counts as a tensor under each name, but its elements and bytes count once.
  struct Amount {
    int64_t tensors = 0;
    int64_t elements = 0;
    int64_t size_bytes = 0;
  };

  struct ListedTensor : TensorInfo {
    int64_t size_bytes = 0;
    /// If this tensor is tied to an earlier one, the name of that one.
    std::string tied_to;
    /// Why the tensor cannot be read, if it cannot.
    std::optional<Error> problem;
  };

  struct PartSummary {
    Part part = Part::kModel;
    Amount total;
    std::map<DType, Amount> by_dtype;
    std::vector<ListedTensor> tensors;
    std::optional<RankMap> map;
  };

  std::string path;
  std::string format;
  /// The format and its variant, described for people.
  std::string detail;
  int64_t ranks = 1;
  Degrees degrees;
  std::optional<int64_t> step;
  /// The number of elements in the model's weights.
  int64_t parameters = 0;
  std::vector<PartSummary> parts;
  /// The keys of what else is saved with the tensors, such as a scheduler.
  std::vector<std::string> extra_keys;
  std::vector<std::string> files;
  std::vector<std::string> side_files;
  std::vector<Note> notes;
  /// The unusual classes and functions that a framework would import to load the checkpoint. Each
  /// maps to one of the files that name it.
  std::map<std::string, std::string> unknown_globals;
  std::vector<PartDigest> digests;
  /// The partition rules that apply to the checkpoint, as the text of a rules file.
  std::string rules;
  /// The class of transformers that it holds, such as "LlamaForCausalLM", or "" if nothing tells.
  std::string architecture;
  /// Whether an export would have the config that its library needs, without that of a base model.
  bool is_described = false;
};

/// One fault that `verify` found.
struct Problem {
  enum class Kind : uint8_t {
    kMissing,
    kSurplus,
    kUnreadable,
    kDamaged,
    kMixed,
    kChecksum,
    kReplicas,
    kMaster,
    kNotFinite,
  };

  Kind kind = Kind::kDamaged;
  Error error;
  /// The name of the tensor that is at fault. Empty if the problem is not about one.
  std::string tensor;
};

struct Verdict {
  std::string path;
  std::string format;
  bool is_quick = false;
  int64_t files = 0;
  int64_t tensors = 0;
  int64_t checked_bytes = 0;
  int64_t unchecked_bytes = 0;
  std::vector<Problem> problems;
  /// What could not be checked, and why.
  std::vector<Note> unchecked;
  std::vector<Note> notes;
};

/// One difference that `diff` found.
struct Mismatch {
  enum class Kind : uint8_t { kOnlyInA, kOnlyInB, kShape, kDtype, kValues, kSetting };

  Kind kind = Kind::kValues;
  Part part = Part::kModel;
  std::string name;
  std::string message;
  /// The tensor on each side that has it.
  std::array<std::optional<TensorInfo>, 2> tensors;
  /// How many elements differ. Unset if the values were not compared.
  std::optional<int64_t> count;
  /// The largest error among those elements, and the index of the first that has it.
  double largest_error = 0;
  std::vector<int64_t> index;
};

struct Comparison {
  std::array<std::string, 2> paths;
  /// The parts that both sides have.
  std::vector<Part> parts;
  /// The number of pairs whose values were compared.
  int64_t tensors = 0;
  /// The largest error in any of them, within the tolerance or not.
  double largest_error = 0;
  /// Every difference. The checkpoints are equal if this list is empty.
  std::vector<Mismatch> mismatches;
  std::vector<Note> notes;
};

/// The name of a part: "model", "master" or "optimizer".
RESHARD_API std::string_view name_of(Part part);
/// The name that JSON reports have for a kind of problem, such as "checksum".
RESHARD_API std::string_view name_of(Problem::Kind kind);

}  // namespace reshard
