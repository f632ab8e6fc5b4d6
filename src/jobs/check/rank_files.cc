// Finds rank files that were copied over each other, or swapped. No checksum shows that.
#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "containers/zip/format.h"
#include "containers/zip/reader.h"
#include "engine/read/replicas.h"
#include "jobs/check/damage.h"
#include "kernels/crc.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

/// What a look at both ends of a file tells.
struct FileSummary {
  /// Equal for files with the same data.
  std::string signature;
  /// Whether the signature covers all of the data, as the CRCs in a zip's directory do.
  bool is_conclusive = false;
  /// The name, less its extension, under which torch.save wrote the file.
  std::string saved_as;
};

FileSummary summary_of(const Location& path) {
  const SourcePtr file = open_file(path);
  const int64_t size = file->size_bytes();
  const std::string head = ZipReader::head_of(*file);
  FileSummary summary;
  // A DCP's file is many zips, end to end.
  if (head.starts_with(zip::kLocalMagic) && path.extension() != ".distcp") {
    const ZipReader archive(file, head);
    std::string crcs;
    for (const ZipRecord& record : archive.records()) {
      summary.saved_as = record.name.substr(0, record.name.find('/'));
      if (contains(record.name, "/data/") && record.crc != 0)
        crcs += formatted("{:x} ", record.crc);
    }
    summary.is_conclusive = !crcs.empty();
    summary.signature = formatted("{} {}", crcs.size(), crc_of(crcs));
  }
  if (!summary.is_conclusive)
    summary.signature = formatted("{} {} {}", size, crc_of(head),
                                  crc_of(file->read(size - std::ssize(head), std::ssize(head))));
  return summary;
}

/// Summarizes each file whose name differs from another's only in its numbers.
std::map<Location, FileSummary> summarize_rank_files(std::span<const Location> files) {
  std::map<std::string, std::set<Location>> by_role;
  for (const Location& file : files) by_role[without_numbers(file.string())].insert(file);
  std::vector<std::pair<Location, FileSummary>> summaries;
  for (const auto& [role, alike] : by_role) {
    if (alike.size() < 2) continue;
    for (const Location& file : alike) summaries.emplace_back(file, FileSummary());
  }
  if (summaries.empty()) return {};
  WorkerPool(files[0].context()).run({std::ssize(summaries), [&](int64_t i, int /*worker*/) {
                                        auto& [file, summary] = summaries[i];
                                        try {
                                          reading(file, [&] { summary = summary_of(file); });
                                        } catch (const Error&) {
                                          // Whoever reads from the file will say what is wrong with
                                          // it.
                                          summary.signature = file.string();
                                        }
                                      }});
  return {summaries.begin(), summaries.end()};
}

/// The files that hold some rank's own data. ZeRO-3's model files do so only if some parameters are
/// frozen. They have a record for every parameter, so looking at them needlessly is slow.
std::vector<Location> files_with_shares(const Checkpoint& checkpoint) {
  std::vector<Location> files = checkpoint.origin.files;
  if (std::ranges::count(checkpoint.parameters, Parameter::Kind::kFrozen, &Parameter::kind) > 0)
    return files;
  std::erase_if(files, [](const Location& file) {
    return matches_glob("zero_pp_rank_*_model_states.pt", file.filename());
  });
  return files;
}

bool is_layer_file(const Location& file) { return file.filename().starts_with("layer_"); }

/// Whether torch.save wrote the file under the name of another rank or layer. Numbers before the
/// word "rank" do not count, since they may be a model's index, which a user is free to change.
bool was_renamed(const Location& file, const FileSummary& summary) {
  const std::string stem = file.stem();
  if (without_numbers(stem) != without_numbers(summary.saved_as)) return false;
  if (is_layer_file(file) || stem.starts_with("consolidated.")) return stem != summary.saved_as;
  return contains(stem, "rank") && !summary.saved_as.ends_with(stem.substr(stem.find("rank")));
}

void add_tensors(const Checkpoint& checkpoint, std::map<const void*, Tensor>& tensors) {
  for (const auto& part :
       {checkpoint.weights(), checkpoint.master_weights(), checkpoint.optimizer_state()}) {
    for (const NamedTensor& one : part) tensors.emplace(one.tensor.identity(), one.tensor);
  }
  for (const Checkpoint& share : checkpoint.model_ranks) add_tensors(share, tensors);
}

/// A ZeRO slice may hold only parameters that tensor parallelism does not cut, and is then the same
/// on all tensor ranks. The weights tell which those are, if they come from other files.
void remove_replicated_state(const Checkpoint& checkpoint, std::map<const void*, Tensor>& tensors) {
  std::map<std::string, Tensor> first_weights;
  for (const Checkpoint& share : checkpoint.model_ranks) {
    for (const Parameter& one : share.parameters) {
      if (!one.weight || !one.master || is_rounded_master(one)) continue;
      const auto [first, is_new] = first_weights.emplace(one.name, *one.weight);
      if (is_new || !one.weight->has_type_of(first->second) ||
          !are_identical(sample_of(*one.weight), sample_of(first->second)))
        continue;
      tensors.erase(one.master->identity());
      for (const NamedTensor& slot : one.slots) tensors.erase(slot.tensor.identity());
    }
  }
}

/// For each suspect file, the tensors that take elements from it which could not match by chance.
using TensorsByFile = std::map<std::string, std::set<const void*>>;

void find_tensors_from(const Checkpoint& checkpoint, TensorsByFile& tensors_from) {
  std::map<const void*, Tensor> tensors;
  add_tensors(checkpoint, tensors);
  remove_replicated_state(checkpoint, tensors);
  for (const auto& entry : tensors) {
    try {
      entry.second.visit_all([&](const Run& run) {
        const Source* file = run.source->file_position().file;
        const auto suspect = file != nullptr ? tensors_from.find(file->name()) : tensors_from.end();
        if (suspect != tensors_from.end() && !suspect->second.contains(entry.first) &&
            !is_repetitive(Tensor::of_run(run)))
          suspect->second.insert(entry.first);
      });
    } catch (const Error&) {
      continue;  // The job may leave this tensor out, and otherwise it gets the same error.
    }
  }
}

/// Whether two files with the same data prove a fault. Two whole tensors may well be equal, and so
/// may two whole layers. Two halves of one tensor are not, nor are two ranks' shares of a model.
bool cannot_be_equal(const Location& first, const Location& second,
                     const TensorsByFile& tensors_from) {
  const std::set<const void*>& left = tensors_from.at(first.string());
  const std::set<const void*>& right = tensors_from.at(second.string());
  if (std::ranges::any_of(left, [&](const void* tensor) { return right.contains(tensor); }))
    return true;
  return !is_layer_file(first) && std::max(left.size(), right.size()) > 1;
}

}  // namespace

std::vector<Error> find_misplaced_ranks(const Checkpoint& checkpoint, bool may_be_equal) {
  const std::map<Location, FileSummary> summaries =
      summarize_rank_files(files_with_shares(checkpoint));
  std::map<std::string, std::vector<Location>> by_signature;
  for (const auto& [file, summary] : summaries)
    by_signature[without_numbers(file.string()) + summary.signature].push_back(file);
  std::erase_if(by_signature,
                [&](const auto& entry) { return may_be_equal || entry.second.size() < 2; });
  TensorsByFile tensors_from;
  for (const auto& [signature, alike] : by_signature) {
    for (const Location& file : alike) tensors_from[file.string()];
  }
  for (const auto& [file, summary] : summaries) {
    if (was_renamed(file, summary)) tensors_from[file.string()];
  }
  if (!tensors_from.empty()) find_tensors_from(checkpoint, tensors_from);

  std::vector<Error> errors;
  std::set<Location> copies;
  for (auto& [signature, alike] : by_signature) {
    std::erase_if(alike,
                  [&](const Location& file) { return tensors_from.at(file.string()).empty(); });
    for (size_t i = 1; i < alike.size(); ++i) {
      if (!cannot_be_equal(alike[0], alike[i], tensors_from)) continue;
      if (!summaries.at(alike[i]).is_conclusive &&
          !are_identical(Tensor::bytes_of(open_file(alike[0])),
                         Tensor::bytes_of(open_file(alike[i]))))
        continue;
      errors.push_back(damaged("{}: it has the same tensors as {}, and should have its own rank's",
                               alike[i], alike[0])
                           .with_cause(Cause::kMixedSaves));
      copies.insert({alike[0], alike[i]});
    }
  }
  for (const auto& [file, summary] : summaries) {
    if (copies.contains(file) || !was_renamed(file, summary) ||
        tensors_from.at(file.string()).empty())
      continue;
    errors.push_back(damaged("{}: it was saved as {}{}, and has that file's tensors", file,
                             summary.saved_as, file.extension())
                         .with_cause(Cause::kMixedSaves));
  }
  return errors;
}

}  // namespace reshard
