// There are two views of a checkpoint. As a model it has names, replicas and master weights, but
// its reader stops at the first fault. As files it can be checked piece by piece. The model is
// scanned as far as it opens, and the files for whatever that did not touch.
#include "jobs/verify/verify.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "jobs/check/damage.h"
#include "jobs/verify/checks.h"
#include "kernels/crc.h"
#include "models/megatron/args.h"
#include "models/transformers/live_model.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

using Kind = Problem::Kind;
using Subject = ValueChecks::Subject;
using Leniency = Subject::Leniency;

int64_t size_of(const Subject& subject) { return subject.tensor.size_bytes(); }

std::vector<Tensor> tensors_of(const Checkpoint& model) {
  std::vector<Tensor> tensors;
  for (const Parameter& one : model.parameters) {
    if (one.weight) tensors.push_back(*one.weight);
    if (one.master) tensors.push_back(*one.master);
    for (const NamedTensor& slot : one.slots) tensors.push_back(slot.tensor);
  }
  return tensors;
}

/// Where the record lies that a run reads.
Source::FilePosition record_of(const Run& run) {
  const Extent item = run.source->item_at(run.source_offset);
  return item.file != nullptr ? Source::FilePosition{item.file, item.begin}
                              : run.source->file_position();
}

bool can_be_rounded(const Parameter& one) {
  return is_floating(one.master->dtype()) && is_floating(one.weight->dtype()) &&
         one.master->shape() == one.weight->shape();
}

void require_whole_model(const Checkpoint& model) {
  const Settings config = transformers::config_of(model);
  if (transformers::has_remote_code(config)) return;
  if (const auto live = transformers::live_model_of(model, config)) {
    require_nothing_lost(model, *live);
    require_no_further_layers(model, *live);
  }
}

class Verifier {
 public:
  Verifier(bool is_quick, const Context& context, ProcessGroup processes)
      : processes_(std::move(processes)),
        verdict_{.is_quick = is_quick},
        findings_(verdict_, context.speller()),
        scanner_(context, [this](const Error& error) { findings_.add(error); }) {}

  Verdict run(const Location& path, const SourceOptions& options) && {
    verdict_.path = path.string();
    must_be_whole_ = true;
    if (const std::optional<Located> located = find(path, options))
      check(*located, read_options(path.context(), options, {}),
            /*was_named=*/is_within(path, located->candidate.path));
    return finish();
  }

  Verdict run(const Located& located, const ReadOptions& options) && {
    check(located, options, /*was_named=*/true);
    return finish();
  }

 private:
  /// A checkpoint of which no tensor could be checked is never called sound.
  Verdict finish() {
    if (verdict_.tensors == 0 && verdict_.problems.empty()) {
      if (last_error_) throw Error(*last_error_);
      findings_.add(
          not_found("{}: there are no weights and no optimizer state in it", verdict_.path));
    }
    findings_.finish();
    return std::move(verdict_);
  }

  std::optional<Located> find(const Location& path, const SourceOptions& options) {
    try {
      return locate(path, options);
    } catch (const Error& error) {
      const bool is_dangling = error.cause() == Cause::kDanglingPointer;
      if (error.kind() != ErrorKind::kDamaged && !is_dangling) throw;
      findings_.add(error);
      findings_.skip("all else, as it is not clear which checkpoint is meant");
      return std::nullopt;
    }
  }

  void check(const Located& located, const ReadOptions& options, bool was_named) {
    verdict_.path = located.candidate.path.string();
    verdict_.format = located.candidate.format.name;
    const std::vector<Location> files = files_of(located);
    const std::vector<FileStamp> stamps = stamps_of(files);
    verdict_.files = std::ssize(files);

    const std::optional<Checkpoint> model = open_model(located, options);
    const std::vector<StoredFile> stored = read_stored_files(files, /*with_items=*/true);
    find_file_faults(located, stored, model ? &*model : nullptr, findings_);
    require_same_files(stamps, stored);
    if (model) {
      check_model(*model, was_named);
      for (const Error& error : find_damage(*model, options.source_ranks)) findings_.add(error);
      if (must_be_whole_) attempt([&] { require_whole_model(*model); });
    }
    if (!find_mixed_steps(stored, findings_) && touched_.size() > 1)
      findings_.skip("whether all files are of one save: they record no steps to compare");
    if (!verdict_.is_quick) check_the_rest(stored, located);

    const std::vector<FileStamp> later = stamps_of(files);
    for (size_t i = 0; i < files.size(); ++i)
      attempt([&] { require_unchanged(files[i], stamps[i], later[i]); });
    findings_.gather_from(processes_);
    explain_limits(located, stored);
  }

  void require_same_files(std::span<const FileStamp> stamps,
                          std::span<const StoredFile> stored) const {
    if (processes_.is_alone()) return;
    Packet seen;
    for (const FileStamp& stamp : stamps) seen.put_number(stamp.size_bytes);
    for (const StoredFile& file : stored) {
      seen.put_text(file.path.string());
      for (const uint32_t crc : file.storage_crcs) seen.put_number(crc);
    }
    processes_.require_same("the list of files",
                            formatted("{} {}", crc_of(seen.bytes()), verdict_.is_quick));
  }

  bool attempt(const std::function<void()>& action) {
    try {
      reading(verdict_.path, action);
      return true;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kUsage || error.kind() == ErrorKind::kCancelled) throw;
      last_error_ = error;
      findings_.add(error);
      return false;
    }
  }

  std::optional<Checkpoint> open_model(const Located& located, ReadOptions options) {
    std::optional<Checkpoint> model;
    const auto open = [&](PartsToRead::Need optimizer) {
      options.parts.optimizer = optimizer;
      model = read_located(located, options);
    };
    is_whole_ = attempt([&] { open(PartsToRead::Need::kYes); });
    try {
      if (!is_whole_) open(PartsToRead::Need::kNo);
    } catch (const Error& error) {
      last_error_ = error;
      findings_.add(error);
    }
    return model;
  }

  /// Opens a tensor's headers, and marks its records as scanned. False if it cannot be read.
  bool touch(const Tensor& tensor) {
    const bool opens = attempt([&] {
      if (const Error* problem = tensor.problem()) throw Error(*problem);
      tensor.visit_all([](const Run&) {});
    });
    is_whole_ = is_whole_ && opens;
    if (opens) tensor.visit_all_stored([&](const Run& run) { mark(record_of(run)); });
    return opens;
  }

  /// Marks a record as scanned, and returns whether it was not marked before. It goes by the
  /// position, since the two views open the same record as different sources.
  bool mark(Source::FilePosition position) {
    if (position.file == nullptr) return false;
    std::vector<int64_t>& offsets = touched_[position.file->name()];
    const auto place = std::ranges::lower_bound(offsets, position.offset);
    if (place != offsets.end() && *place == position.offset) return false;
    offsets.insert(place, position.offset);
    return true;
  }

  /// `was_named` is false if the checkpoint was found by a search, and not named by the user.
  void check_model(const Checkpoint& model, bool was_named) {
    verdict_.format = model.origin.format.name;
    for (const Note& note : model.notes)
      note.level == Note::Level::kWarning ? findings_.skip(note) : findings_.note(note);
    if (model.weights().empty() && !was_named)
      findings_.add(not_found("{}: there are no weights in it or beside it", verdict_.path));
    if (is_whole_ && !model.optimizer) findings_.skip("optimizer state, as there is none");

    const Settings args = args_of(model);
    const bool has_quantized = !quantizing_setting(args).empty();
    if (model.optimizer && has_quantized)
      findings_.skip("whether the master weights round to the weights that the job kept quantized");

    scanner_.open(tensors_of(model));
    std::vector<Subject> alone;
    std::vector<std::array<Subject, 2>> pairs;
    ReplicaChecks replicas;
    std::unordered_set<const void*> seen;
    const auto add = [&](Subject subject) {
      if (!seen.insert(subject.tensor.identity()).second || !touch(subject.tensor)) return false;
      ++verdict_.tensors;
      replicas.add(subject.tensor, subject.name);
      alone.push_back(std::move(subject));
      return true;
    };
    for (const Parameter& one : model.parameters) {
      const std::string& name = one.name.empty() ? one.optimizer_name : one.name;
      // Masks are infinite by design.
      const Leniency leniency =
          one.kind == Parameter::Kind::kBuffer ? Leniency::kInfinities : Leniency::kNone;
      const bool has_master = one.master && add({name, *one.master, leniency, /*is_master=*/true});
      const bool has_weight =
          one.weight && !is_rounded_master(one) && add({name, *one.weight, leniency});
      if (has_master && has_weight && can_be_rounded(one) &&
          !(has_quantized && was_quantized(args, one.name))) {
        pairs.push_back({alone.end()[-2], alone.back()});
        alone.erase(alone.end() - 2, alone.end());
      }
      for (const auto& [slot, tensor] : one.slots)
        add({slot_name(one.optimizer_name, slot), tensor});
    }
    if (verdict_.is_quick) return;

    values_.find_non_finite(processes_.share_of(std::move(alone), size_of));
    values_.compare_masters(
        processes_.share_of(std::move(pairs), [](const auto& pair) { return size_of(pair[0]); }));
    std::vector<ReplicaChecks::Check> checks = replicas.take();
    std::erase_if(checks, [&](const auto& check) { return !touch(check.replica->copy); });
    values_.compare_replicas(processes_.share_of(
        std::move(checks), [](const auto& check) { return check.replica->copy.size_bytes(); }));
  }

  /// Scans the records that the model did not touch. What is saved beside a model may well be
  /// infinite, as a best score is at first. But if the model is not whole, its own tensors are
  /// among these.
  void check_the_rest(std::span<const StoredFile> stored, const Located& located) {
    std::vector<Subject> subjects;
    for (const StoredFile& file : stored) {
      const bool may_be_trained =
          !is_whole_ && std::ranges::count(located.side_files, file.path) == 0;
      for (const Leaf& leaf : file.leaves) {
        const Tensor* tensor = leaf.tensor();
        if (tensor == nullptr || tensor->problem() != nullptr || is_touched(*tensor)) continue;
        subjects.push_back(
            {dotted(leaf.path), *tensor,
             may_be_trained && tensor->numel() > 1 ? Leniency::kNone : Leniency::kAll});
      }
    }
    std::erase_if(subjects, [&](const Subject& subject) { return !touch(subject.tensor); });
    values_.find_non_finite(processes_.share_of(std::move(subjects), size_of));

    std::vector<Scanner::Item> records;
    for (const StoredFile& file : stored) {
      for (const SourcePtr& record : file.records) {
        if (mark(record->file_position())) records.push_back({Tensor::bytes_of(record)});
      }
    }
    records = processes_.share_of(std::move(records),
                                  [](const Scanner::Item& item) { return item[0].size_bytes(); });
    scanner_.scan(records, [](size_t, int64_t, std::span<const Elements>) {});
    scanner_.finish_records(processes_);
    verdict_.checked_bytes = scanner_.tracker().checked_bytes();
    verdict_.unchecked_bytes = scanner_.tracker().unchecked_bytes();
  }

  bool is_touched(const Tensor& tensor) {
    bool is_all_touched = true;
    tensor.visit_all([&](const Run& run) {
      const auto [file, offset] = record_of(run);
      if (file != nullptr && !std::ranges::binary_search(touched_[file->name()], offset))
        is_all_touched = false;
    });
    return is_all_touched;
  }

  void explain_limits(const Located& located, std::span<const StoredFile> stored) {
    for (const Note& other_weights : located.notes) findings_.skip(other_weights);
    if (verdict_.is_quick) {
      findings_.skip(message("checksums, replicas, master weights, NaN and Inf: {} reads no data",
                             option::kQuick));
    } else if (!is_whole_) {
      findings_.skip("replicas and master weights of what could not be put together");
    }
    if (verdict_.unchecked_bytes > 0) {
      findings_.skip(
          formatted("bit flips in {}: safetensors and torch's legacy format have no "
                    "checksums, and torch can be told to write none",
                    human_bytes(verdict_.unchecked_bytes)));
    }
    if (std::ranges::any_of(stored, is_folder, &StoredFile::path))
      findings_.skip("bit flips in .metadata, which has no checksum");
  }

  ProcessGroup processes_;
  Verdict verdict_;
  Findings findings_;
  Scanner scanner_;
  ValueChecks values_{scanner_, findings_};
  bool is_whole_ = false;
  /// False for the output of a job, which may have left layers out as asked.
  bool must_be_whole_ = false;
  /// The last reason why something could not be read.
  std::optional<Error> last_error_;
  /// The offsets of the records in each file that a scan reads, in order.
  std::map<std::string, std::vector<int64_t>> touched_;
};

}  // namespace

Verdict verify(const Location& checkpoint, const VerifyOptions& options,
               const ProcessGroup& processes) {
  Verdict verdict =
      Verifier(options.is_quick, checkpoint.context(), processes).run(checkpoint, options.source);
  checkpoint.context().throw_if_cancelled();
  return verdict;
}

Verdict verify_headers(const Located& located, const ReadOptions& options) {
  return Verifier(/*is_quick=*/true, located.folder.context(), {}).run(located, options);
}

}  // namespace reshard
