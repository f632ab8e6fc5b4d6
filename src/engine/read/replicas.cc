#include "engine/read/replicas.h"

#include <unordered_set>

#include "base/text.h"
#include "engine/read/fetch.h"

namespace reshard {
namespace {

constexpr int64_t kElementsPerStep = 16384;

/// Whether the bytes repeat with a period of at most half their length. The shortest period is the
/// length less the longest border, which the failure function of Knuth, Morris and Pratt gives.
bool is_periodic(std::string_view bytes) {
  std::vector<size_t> borders(bytes.size(), 0);
  for (size_t i = 1; i < bytes.size(); ++i) {
    size_t border = borders[i - 1];
    while (border > 0 && bytes[i] != bytes[border]) border = borders[border - 1];
    borders[i] = border + (bytes[i] == bytes[border] ? 1 : 0);
  }
  return 2 * borders.back() >= bytes.size();
}

/// Compares two tensors of one shape, a block at a time. They must have the same bits, unless
/// `rounds_left` is set. `pool` may be null, or else can stop the comparison.
Difference compare_tensors(const Tensor& left, const Tensor& right, bool rounds_left,
                           Gatherer& gatherer, const WorkerPool* pool = nullptr) {
  Difference difference;
  std::string of_left;
  std::string of_right;
  for (int64_t begin = 0; begin < left.numel(); begin += kElementsPerStep) {
    if (pool != nullptr) pool->throw_if_stopping();
    const int64_t count = std::min(kElementsPerStep, left.numel() - begin);
    of_left.resize(count * width_of(left.dtype()));
    of_right.resize(count * width_of(right.dtype()));
    gatherer.gather_range(left, begin, begin + count, of_left.data());
    gatherer.gather_range(right, begin, begin + count, of_right.data());
    const Elements lefts{left.dtype(), of_left};
    const Elements rights{right.dtype(), of_right};
    difference.add(rounds_left ? compare_rounded(lefts, rights, begin)
                               : compare(lefts, rights, begin));
  }
  return difference;
}

}  // namespace

bool are_identical(const Tensor& left, const Tensor& right) {
  if (left.identity() == right.identity()) return true;
  if (!left.has_type_of(right)) return false;
  ChecksumTracker tracker;
  Gatherer gatherer(&tracker);
  return compare_tensors(left, right, /*rounds_left=*/false, gatherer).count == 0;
}

bool is_rounding_of(const Tensor& narrow, const Tensor& wide) {
  ChecksumTracker tracker;
  Gatherer gatherer(&tracker);
  return narrow.shape() == wide.shape() &&
         compare_tensors(wide, narrow, /*rounds_left=*/true, gatherer).count == 0;
}

bool is_repetitive(const Tensor& tensor) {
  if (tensor.numel() < 2) return true;
  const int64_t count = std::min(tensor.numel(), kElementsPerStep);
  const auto is_periodic_from = [&](int64_t first) {
    return is_periodic(read_bytes(tensor.flatten().narrow(0, first, count)));
  };
  return is_periodic_from(0) && is_periodic_from(tensor.numel() - count);
}

void require_equal_replicas(const NamedTensor& named) {
  ReplicaChecks checks;
  checks.add(named.tensor, named.name);
  for (const auto& [name, replica] : checks.take()) {
    if (!replica->must_match || are_identical(replica->kept, replica->copy)) continue;
    throw damaged("'{}' differs between {} and {}", name, replica->kept_in, replica->copy_in)
        .with_tensor(name)
        .with_hint(message("`convert` with {} writes a checkpoint with the first copy",
                           option::kReplicas("first")));
  }
}

std::vector<NamedTensor> with_replicas_checked(std::vector<NamedTensor> tensors) {
  std::unordered_map<const void*, Tensor> checked;
  for (NamedTensor& named : tensors) {
    const Tensor& stored = named.tensor;
    if (!stored.recipe().involves_replicas() || stored.problem() != nullptr) continue;
    const Tensor on_first_read = Tensor::deferred(stored.dtype(), stored.shape(), [named] {
      require_equal_replicas(named);
      return named.tensor;
    });
    named.tensor = checked.emplace(stored.identity(), on_first_read).first->second;
  }
  return tensors;
}

std::string ReplicaChecks::Check::describe(const Difference& difference) const {
  return formatted("'{}' differs between {} and {} in {}, by up to {:.3g}", name, replica->kept_in,
                   replica->copy_in, counted(difference.count, "element"), difference.error);
}

void ReplicaChecks::add(const Tensor& tensor, const std::string& name) {
  if (!tensor.recipe().involves_replicas() || !seen_.emplace(tensor.identity(), tensor).second)
    return;
  for (const Replica& replica : tensor.recipe().replicas()) pending_.push_back({name, &replica});
  for (const Tensor& input : tensor.recipe().inputs()) add(input, name);
}

std::vector<std::string> ReplicaChecks::run(WorkerPool& pool,
                                            const std::function<Gatherer&(int)>& gatherer_of,
                                            bool take_first) {
  const std::vector<Check> checks = take();
  std::vector<Difference> differences(checks.size());
  const auto compare_one = [&](int64_t i, int worker) {
    differences[i] = compare_tensors(checks[i].replica->kept, checks[i].replica->copy,
                                     /*rounds_left=*/false, gatherer_of(worker), &pool);
  };
  const auto foresee = [&](int64_t i, Reads& reads) {
    for (const Tensor& one : {checks[i].replica->kept, checks[i].replica->copy})
      reads.add(one, 0, one.numel());
  };
  run_reads({{{std::ssize(checks), compare_one}, foresee}}, pool,
            {pool.context().has_remote_store(), 2 * kDecompressorBytes});

  std::vector<std::string> notes;
  std::unordered_set<std::string_view> noted;
  for (size_t i = 0; i < checks.size(); ++i) {
    if (differences[i].count == 0) continue;
    const auto& [name, replica] = checks[i];
    const std::string finding = checks[i].describe(differences[i]);
    if (replica->must_match && !take_first) {
      throw ambiguous("{}, but both should hold the same copy", finding)
          .with_tensor(name)
          .with_hint(message("{}; if the ranks only drifted apart, pass {}",
                             hint_for(Cause::kMixedSaves), option::kReplicas("first")));
    }
    if (noted.insert(name).second) notes.push_back(finding + "; took the first");
  }
  return notes;
}

}  // namespace reshard
