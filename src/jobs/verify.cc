// There are two views of a checkpoint. As a model it has names, replicas and master weights, but
// its reader stops at the first fault. As files it can be checked piece by piece. The model is
// scanned as far as it opens, and the files for whatever that did not touch.
#include "jobs/verify.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_set>

#include "core/text.h"
#include "engine/input_file.h"
#include "engine/replicas.h"
#include "jobs/verify_files.h"
#include "models/parameters.h"

namespace reshard {
namespace {

using Kind = Problem::Kind;
using Item = Scanner::Item;

std::string describe(const NonFinite& found) {
  std::vector<std::string> parts;
  if (found.nans > 0) parts.push_back(formatted("{} NaN", found.nans));
  if (found.infinities > 0) parts.push_back(formatted("{} Inf", found.infinities));
  return join(parts, " and ");
}

/// The stored elements of a run, as they come out of it.
Tensor tensor_of(const Run& run) {
  Dims shape;
  Dims strides;
  for (const Run::Axis& axis : run.axes) {
    shape.push_back(axis.count);
    strides.push_back(axis.source_stride / run.source_width());
  }
  Tensor tensor = Tensor::stored(run.source->shared_from_this(), run.stored_dtype, std::move(shape),
                                 run.source_offset, strides);
  for (const Step& step : run.steps) {
    if (step.kind == Step::Kind::kCast) tensor = tensor.cast(step.to);
  }
  return tensor;
}

/// A tensor whose values are looked at.
struct Subject {
  std::string name;
  /// Before the name in messages.
  std::string_view role;
  Tensor tensor;
  /// Masks have them by design.
  bool may_be_infinite = false;
};

class Verifier {
 public:
  Verifier(bool is_quick, const ScanSettings& settings)
      : verdict_{.is_quick = is_quick},
        scanner_(settings, [this](const Error& error) { findings_.add(error); }) {}

  Verdict run(const fs::path& path, const SourceOptions& options) && {
    const Located located = locate(path, options);
    verdict_.path = located.candidate.path;
    verdict_.format = located.candidate.format;
    verdict_.notes = located.notes;
    const std::vector<fs::path> files = files_of(located);
    const std::vector<FileStamp> stamps = stamps_of(files);
    verdict_.files = std::ssize(files);

    open_model(located, options);
    const std::vector<StoredFile> stored = read_stored_files(files, /*with_items=*/true);
    for (const StoredFile& file : stored) report_on(file);
    if (model_) check_model(*model_);
    const bool has_steps = find_mixed_steps(stored, findings_);
    if (!verdict_.is_quick) check_the_rest(stored, located);
    explain_limits(stored, has_steps);

    const std::vector<FileStamp> later = stamps_of(files);
    for (size_t i = 0; i < files.size(); ++i)
      attempt([&] { require_unchanged(files[i], stamps[i], later[i]); });
    findings_.finish();
    return std::move(verdict_);
  }

 private:
  static std::vector<FileStamp> stamps_of(std::span<const fs::path> files) {
    std::vector<FileStamp> stamps;
    for (const fs::path& file : files)
      stamps.push_back(is_file(file) ? stamp_of(file) : FileStamp());
    return stamps;
  }

  bool attempt(const std::function<void()>& action) {
    try {
      reading(verdict_.path.string(), action);
      return true;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kUsage || error.kind() == ErrorKind::kCancelled) throw;
      findings_.add(error);
      return false;
    }
  }

  void open_model(const Located& located, const SourceOptions& options) {
    const auto open = [&](Wanted::Need optimizer) {
      model_ = read_located(located, read_options(options, {.optimizer = optimizer}));
    };
    is_whole_ = attempt([&] { open(Wanted::Need::kYes); });
    if (is_whole_) return;
    try {
      open(Wanted::Need::kNo);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kUnsupported && verdict_.problems.empty()) throw;
      findings_.add(error);
    }
  }

  void report_on(const StoredFile& file) {
    for (const Error& problem : file.problems) findings_.add(problem);
    for (const fs::path& path : file.surplus) {
      findings_.add(
          Kind::kSurplus,
          damaged("{}: the metadata do not name it", path.string()).with_hint(kMixedHint));
    }
  }

  /// Opens its headers, and notes where it lies. False if it cannot be read.
  bool touch(const Tensor& tensor) {
    const bool opens = attempt([&] {
      if (const Error* problem = tensor.problem()) throw Error(*problem);
      tensor.visit_range(0, tensor.numel(), 0, [](const Run&) {});
    });
    is_whole_ = is_whole_ && opens;
    if (opens) tensor.visit_range(0, tensor.numel(), 0, [&](const Run& run) { mark(*run.source); });
    return opens;
  }

  /// Returns whether it is new. The two views open the same record as different sources.
  bool mark(const Source& source) {
    const Source::Locus locus = source.locus();
    return locus.file != nullptr && touched_[locus.file->name()].insert(locus.offset).second;
  }

  void check_model(const Checkpoint& model) {
    verdict_.format = model.origin.format;
    verdict_.notes = model.notes;
    std::ranges::copy(model.warnings, std::back_inserter(verdict_.unchecked));
    find_surplus_shards(model.origin, findings_);

    std::vector<Subject> alone;
    std::vector<Subject> masters;
    std::vector<Subject> weights;
    std::unordered_set<const void*> seen;
    const auto add = [&](Subject subject) {
      if (!seen.insert(subject.tensor.identity()).second || !touch(subject.tensor)) return false;
      ++verdict_.tensors;
      replicas_.add(subject.tensor, subject.name);
      alone.push_back(std::move(subject));
      return true;
    };
    for (const Parameter& one : model.parameters) {
      const std::string& name = one.name.empty() ? one.optimizer_name : one.name;
      const bool has_master = one.master && add({name, "the master weight ", *one.master});
      const bool is_buffer = one.kind == Parameter::Kind::kBuffer;
      const bool has_weight =
          one.weight && !is_rounded_master(one) && add({name, "", *one.weight, is_buffer});
      if (has_master && has_weight && is_floating(one.master->dtype()) &&
          is_floating(one.weight->dtype()) && one.master->shape() == one.weight->shape()) {
        for (std::vector<Subject>* side : {&weights, &masters}) {
          side->push_back(std::move(alone.back()));
          alone.pop_back();
        }
      }
      for (const auto& [slot, tensor] : one.slots)
        add({slot_name(one.optimizer_name, slot), "", tensor});
    }
    if (verdict_.is_quick) return;
    check_values(alone);
    check_masters(masters, weights);
    check_replicas();
  }

  std::vector<NonFinite> count_in(std::span<const Item> items) {
    std::vector<NonFinite> counts(items.size());
    scanner_.scan(items, [&](size_t item, int64_t /*first*/, std::span<const Elements> blocks) {
      add_count(counts[item], blocks[0]);
    });
    return counts;
  }

  void add_count(NonFinite& count, Elements block) {
    const NonFinite found = count_non_finite(block);
    if (!found.any()) return;
    const std::scoped_lock lock(mutex_);
    count.add(found);
  }

  void check_values(std::span<const Subject> subjects) {
    std::vector<Item> items;
    for (const Subject& subject : subjects) items.push_back({subject.tensor});
    const std::vector<NonFinite> counts = count_in(items);
    for (size_t i = 0; i < subjects.size(); ++i) report_non_finite(subjects[i], counts[i]);
  }

  /// Reads the tensor again, piece by piece, to tell the files.
  void report_non_finite(const Subject& subject, const NonFinite& total) {
    if (!total.any()) return;
    std::vector<Item> pieces;
    std::vector<std::string> files;
    subject.tensor.visit_range(0, subject.tensor.numel(), 0, [&](const Run& run) {
      if (const Source* file = run.source->locus().file) {
        pieces.push_back({tensor_of(run)});
        files.push_back(file->name());
      }
    });
    const std::vector<NonFinite> counts = count_in(pieces);
    std::map<std::string, NonFinite, decltype(&natural_less)> by_file(natural_less);
    for (size_t i = 0; i < files.size(); ++i) {
      if (counts[i].any()) by_file[files[i]].add(counts[i]);
    }
    std::vector<std::string> lines;
    for (const auto& [file, count] : by_file)
      lines.push_back(formatted("{} in {}", describe(count), file));
    const Error error = damaged("{}'{}' has {}:", subject.role, subject.name, describe(total));
    if (subject.may_be_infinite && total.nans == 0) {
      verdict_.notes.push_back(formatted("the buffer {} {}", error.message(), abridged(lines)));
    } else {
      findings_.add(Kind::kNotFinite, error.with_details(std::move(lines)), subject.name);
    }
  }

  void check_masters(std::span<const Subject> masters, std::span<const Subject> weights) {
    std::vector<Item> pairs;
    for (size_t i = 0; i < masters.size(); ++i)
      pairs.push_back({masters[i].tensor, weights[i].tensor});
    std::vector<std::array<NonFinite, 2>> counts(pairs.size());
    std::vector<Difference> differences(pairs.size());
    scanner_.scan(pairs, [&](size_t i, int64_t first, std::span<const Elements> blocks) {
      for (size_t side = 0; side < 2; ++side) add_count(counts[i].at(side), blocks[side]);
      const Difference found = compare_rounded(blocks[0], blocks[1], first);
      const std::scoped_lock lock(mutex_);
      differences[i].add(found);
    });
    for (size_t i = 0; i < pairs.size(); ++i) {
      report_non_finite(masters[i], counts[i][0]);
      report_non_finite(weights[i], counts[i][1]);
      if (differences[i].count == 0) continue;
      findings_.add(
          Kind::kMaster,
          damaged("the master weight '{}' does not round to the model's in {}, by up to "
                  "{:.3g}",
                  masters[i].name, counted(differences[i].count, "element"), differences[i].error)
              .with_hint("the model's and the optimizer's files may be of different saves"),
          masters[i].name);
    }
  }

  void check_replicas() {
    std::vector<ReplicaChecks::Check> checks = replicas_.take();
    std::erase_if(checks, [&](const auto& check) { return !touch(check.replica->copy); });
    std::vector<Item> pairs;
    for (const auto& [name, replica] : checks) pairs.push_back({replica->kept, replica->copy});
    const std::vector<Difference> differences = scanner_.compare(pairs);
    for (size_t i = 0; i < checks.size(); ++i) {
      if (differences[i].count == 0) continue;
      const std::string text = checks[i].describe(differences[i]);
      if (checks[i].replica->must_match || !std::isfinite(differences[i].error)) {
        findings_.add(Kind::kReplicas, damaged("{}", text), checks[i].name);
      } else {
        verdict_.notes.push_back(text + ", as a buffer may");
      }
    }
  }

  /// What is saved beside a model may well be infinite, as a best score is at first. So values are
  /// looked at only if the model is not whole.
  void check_the_rest(std::span<const StoredFile> stored, const Located& located) {
    std::vector<Subject> subjects;
    std::vector<Item> records;
    for (const StoredFile& file : stored) {
      const bool has_values = !is_whole_ && std::ranges::count(located.side_files, file.path) == 0;
      for (const Leaf& leaf : file.leaves) {
        const Tensor* tensor = leaf.tensor();
        if (tensor == nullptr || tensor->problem() != nullptr) continue;
        const std::vector<SourcePtr> fresh = untouched_sources_of(*tensor);
        if (has_values && !fresh.empty()) subjects.push_back({dotted(leaf.path), "", *tensor});
        for (const SourcePtr& source : fresh) {
          if (!has_values && source->has_crc() && mark(*source))
            records.push_back({Tensor::bytes_of(source)});
        }
      }
    }
    std::erase_if(subjects, [&](const Subject& subject) { return !touch(subject.tensor); });
    check_values(subjects);
    for (const StoredFile& file : stored) {
      for (const SourcePtr& record : file.records) {
        if (record->has_crc() && mark(*record)) records.push_back({Tensor::bytes_of(record)});
      }
    }
    scanner_.scan(records, [](size_t, int64_t, std::span<const Elements>) {});
    scanner_.finish_records();
    verdict_.checked_bytes = scanner_.ledger().checked_bytes();
    verdict_.unchecked_bytes = scanner_.ledger().unchecked_bytes();
  }

  std::vector<SourcePtr> untouched_sources_of(const Tensor& tensor) {
    std::vector<SourcePtr> sources;
    tensor.visit_range(0, tensor.numel(), 0, [&](const Run& run) {
      const Source::Locus locus = run.source->locus();
      if (locus.file != nullptr && !touched_[locus.file->name()].contains(locus.offset))
        sources.push_back(run.source->shared_from_this());
    });
    return sources;
  }

  void explain_limits(std::span<const StoredFile> stored, bool has_steps) {
    std::vector<std::string>& lines = verdict_.unchecked;
    if (verdict_.is_quick) {
      lines.emplace_back("checksums, replicas, master weights, NaN and Inf: --quick reads no data");
    } else if (!is_whole_) {
      lines.emplace_back("replicas and master weights of what could not be put together");
    }
    if (verdict_.unchecked_bytes > 0) {
      lines.push_back(
          formatted("bit flips in {}: safetensors and torch's legacy format have no "
                    "checksums, and torch can be told to write none",
                    human_bytes(verdict_.unchecked_bytes)));
    }
    if (std::ranges::any_of(stored, is_folder, &StoredFile::path))
      lines.emplace_back("bit flips in .metadata, which has no checksum");
    if (!has_steps && touched_.size() > 1)
      lines.emplace_back("whether all files are of one save: they record no steps to compare");
  }

  Verdict verdict_;
  Findings findings_{verdict_};
  Scanner scanner_;
  std::optional<Checkpoint> model_;
  bool is_whole_ = false;
  ReplicaChecks replicas_;
  /// The offsets of the records in each file that a scan reads.
  std::map<std::string, std::set<int64_t>> touched_;
  std::mutex mutex_;
};

}  // namespace

Verdict verify(const fs::path& checkpoint, const SourceOptions& options, bool is_quick,
               const ScanSettings& settings) {
  return Verifier(is_quick, settings).run(checkpoint, options);
}

}  // namespace reshard
