#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/rank_optimizer.h"
#include "formats/megatron/read/optimizer_keys.h"
#include "formats/megatron/read/read.h"
#include "models/megatron/args.h"
#include "models/megatron/names.h"
#include "models/megatron/settings.h"
#include "models/rules/joiner.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

/// One more than the highest of each number in the folders' names.
Dims extents_of(std::span<const std::string> rank_folders) {
  Dims extents{1};
  for (const std::string& name : rank_folders) {
    const std::vector<std::string> parts = split(replaced(name, "mp_rank_", ""), '_');
    extents.resize(std::max(extents.size(), parts.size()), 1);
    for (size_t i = 0; i < parts.size(); ++i)
      extents[i] = std::max(
          extents[i], std::min<int64_t>(parse_count(parts[i]).value_or(0), INT32_MAX - 1) + 1);
  }
  return extents;
}

/// The router has a row for each expert of the whole model.
int64_t expert_ranks_in(std::span<const Parameter> parameters) {
  const int64_t own = count_experts(parameters);
  const auto router = std::ranges::find_if(
      parameters, [](const Parameter& one) { return one.name.ends_with(".router.weight"); });
  if (own == 0 || router == parameters.end() || shape_of(*router).empty()) return 0;
  return std::clamp<int64_t>(shape_of(*router)[0] / own, 1, INT32_MAX);
}

/// Works out the degrees of a checkpoint without `args`, as conversion scripts write them.
/// `first` is what the first of `rank_folders` holds.
Grid infer_grid(std::span<const std::string> rank_folders, const Chunks& first,
                std::optional<int64_t> recorded_tensor_ranks, Checkpoint& checkpoint) {
  const Dims extents = extents_of(rank_folders);
  Grid grid;
  grid.tp = grid.etp =
      tensor_ranks_of(first[0], /*files=*/extents[0], recorded_tensor_ranks, checkpoint);
  grid.ep = expert_ranks_in(first[0]);
  if (grid.ep == 0) grid.ep = extents.size() == 3 ? extents[2] : 1;
  if (extents.size() > (grid.ep > 1 ? 2 : 1)) grid.pp = std::max<int64_t>(extents[1], 2);
  return grid;
}

class RankFilesReader {
 public:
  RankFilesReader(const Location& folder, const std::vector<std::string>& rank_folders,
                  const ReadOptions& options)
      : folder_(folder),
        rank_folders_(rank_folders),
        options_(options),
        first_(file_in(rank_folders[0])),
        checkpoint_{.rules = options.rules.rules,
                    .ignored_settings = options.ignored_settings,
                    .origin = {.path = folder}} {}

  Checkpoint read() && {
    add_common_state(checkpoint_, first_.keep(first_.root()));
    add_run_files(checkpoint_, options_.parts);
    const Settings args = args_of(checkpoint_);
    const bool has_args = describes_model(args);
    grid_ = has_args ? Grid::in_args(args)
                     : infer_grid(rank_folders_, chunks_in(first_), recorded_tensor_ranks(),
                                  checkpoint_);
    is_tied_ = has_args ? !args.is_set("untie_embeddings_and_output_weights")
                        : spelling_of(chunks_in(first_)[0]) == Spelling::kLegacy;
    require_known_weight_layout(checkpoint_, grid_.tp, grid_.etp);
    if (!grid_.has_folder_for_each_rank()) {
      throw damaged(
          "{}: it was saved with TP {} and expert TP {}, so ranks with different parts of the "
          "experts overwrote each other's files",
          folder_, grid_.tp, grid_.etp);
    }
    const std::vector<Grid::Rank> ranks = grid_.saving_ranks();
    find_files(ranks);

    std::vector<RankShare> shares;
    Prefetcher<RankSave> saves(
        checkpoint_.origin.files[0].context(), ranks.size(),
        [this, files = checkpoint_.origin.files](size_t i) { return open_rank(files[i]); });
    for (const Grid::Rank& rank : ranks) {
      RankSave save = saves.next();
      shares.push_back(reading(save.file.name(), [&] { return read_rank(rank, save); }));
      if (unknown_keys_.refusal()) keep_as_saved(rank, save);
    }
    require_ranks_in_order();
    join_shares(std::move(shares), is_tied_, grid_, checkpoint_);
    require_whole_model(args);
    if (groups_) add_groups(checkpoint_, links_in(groups_->root), groups_->arena);
    unknown_keys_.apply_to(checkpoint_);
    const auto arena = std::make_shared<Arena>();
    checkpoint_.templates[kElementsTemplate] = {
        arena, arena->integer(count_elements(checkpoint_.parameters))};

    if (has_module_state_)
      checkpoint_.notes.add("left out the modules' _extra_state, such as FP8 scales");
    grid_.record_in(checkpoint_.origin);
    checkpoint_.origin.ranks = std::ssize(ranks);
    if (ranks.size() == 1) checkpoint_.origin.tree_file = first_.path();
    return std::move(checkpoint_);
  }

 private:
  struct RankSave {
    TorchFile file;
    Location buffers_path;
    /// The file of a distributed optimizer, if that is to be read and this rank saved one.
    std::optional<TorchFile> buffers;
  };

  Location file_in(const std::string& rank_folder) const {
    return folder_ / rank_folder / kRankFileName;
  }

  void find_files(std::span<const Grid::Rank> ranks) {
    std::vector<Location>& files = checkpoint_.origin.files;
    for (const Grid::Rank& rank : ranks) files.push_back(file_in(grid_.folder_of(rank)));
    // A model that was never cut may have been taken out of its folders.
    if (files.size() == 1 && rank_folders_[0].empty()) files = {file_in("")};
    require_files(files, folder_.string());
    std::set<std::string> expected{""};
    for (const Grid::Rank& rank : grid_.loading_ranks()) expected.insert(grid_.folder_of(rank));
    std::vector<std::string> surplus = rank_folders_;
    std::erase_if(surplus, [&](const std::string& name) { return expected.contains(name); });
    if (!surplus.empty()) {
      throw damaged("{}: {} was saved with TP {}, PP {} and EP {}, which have no {}", folder_,
                    rank_folders_[0], grid_.tp, grid_.pp, grid_.ep, join(surplus, ", "))
          .with_cause(Cause::kMixedSaves);
    }
    if (first_.root().get("optimizer").is_none() ||
        !should_read_masters_at(checkpoint_, options_.parts, folder_))
      return;
    require_known_optimizer_layout(checkpoint_);
    groups_ = Document();
    reads_buffers_ = args_of(checkpoint_).is_set("use_distributed_optimizer");
  }

  Chunks chunks_in(TorchFile& file) {
    std::map<int64_t, Value> models;
    for (const auto& [key, value] : file.root().pairs()) {
      if (key.is_string("model")) models.emplace(0, value);
      const auto number =
          key.is(Value::Kind::kString) ? match_numbered("model#", key.text()) : std::nullopt;
      if (number) models.emplace(number->front(), value);
    }
    if (models.empty()) throw damaged("{}: it has no 'model'", file.name());
    Chunks chunks;
    for (const auto& [number, model] : models) {
      std::vector<Parameter>& chunk = chunks.emplace_back();
      for (const Leaf& leaf : file.leaves_in(model)) {
        std::string name = dotted(leaf.path);
        const Tensor* tensor = leaf.tensor();
        if (contains(name, "_extra_state")) {
          has_module_state_ = has_module_state_ || (tensor != nullptr && tensor->numel() > 0);
        } else if (tensor != nullptr) {
          chunk.push_back({.name = std::move(name), .weight = *tensor});
        } else if (const Value value = leaf.value().root;
                   value.is(Value::Kind::kObject) && !value.is_mapping()) {
          throw unsupported(
              "{}: '{}' is saved as {} and not as a plain tensor, as happens with fp8_param_gather",
              file.name(), name, value.describe())
              .with_hint("save the run with --ckpt-format torch_dist, which stores plain weights");
        }
      }
    }
    return chunks;
  }

  std::optional<int64_t> recorded_tensor_ranks() const {
    if (options_.rules.tensor_ranks) return options_.rules.tensor_ranks;
    return Settings(first_.keep(first_.root()), first_.name()).count(kTensorRanksKey);
  }

  RankSave open_rank(const Location& path) const {
    RankSave save{TorchFile(path), path.parent_path() / kBuffersFileName};
    if (reads_buffers_ && is_file(save.buffers_path))
      save.buffers.emplace(save.buffers_path, TorchFile::Root::kAny);
    return save;
  }

  RankShare read_rank(const Grid::Rank& rank, RankSave& save) {
    TorchFile& file = save.file;
    const Location& buffers = save.buffers_path;
    require_same_save(file);
    if (const Value saver = file.root().get("args").get("rank"); saver.is(Value::Kind::kInteger))
      savers_.push_back(saver.integer());
    RankShare share{rank, file.name(), chunks_in(file)};
    for (std::vector<Parameter>& chunk : share.chunks) mark_frozen(chunk, args_of(checkpoint_));
    checkpoint_.origin.unread_files.push_back(buffers);
    if (!groups_) return share;

    const Value optimizer = file.root().at("optimizer");
    unknown_keys_.look_in_optimizer(optimizer, file.name());
    if (count_groups(optimizer) > count_groups(groups_->root)) groups_ = file.keep(optimizer);
    if (reads_buffers_) {
      if (!rank.is_first_with_dense && !is_present(buffers) && grid_.ep == 1) return share;
      require_files({&buffers, 1}, folder_.string());
      if (!save.buffers) save.buffers.emplace(buffers, TorchFile::Root::kAny);
      checkpoint_.origin.files.push_back(buffers);
      unknown_keys_.look_in_buffers(save.buffers->root(), save.buffers->name());
    }
    unknown_keys_.place_state([&] {
      const Settings args = args_of(checkpoint_);
      reads_buffers_ ? read_buffers(*save.buffers, args, embedding_repeat(args), share.chunks)
                     : read_plain_optimizer(file, args, share.chunks);
    });
    return share;
  }

  EmbeddingRepeat embedding_repeat(const Settings& args) const {
    if (grid_.pp == 1) return EmbeddingRepeat::kNone;
    if (args.is_set("mtp_num_layers")) return EmbeddingRepeat::kForMtp;
    return is_tied_ ? EmbeddingRepeat::kAsHead : EmbeddingRepeat::kNone;
  }

  /// Keeps a rank's files as templates. An optimizer with unknown keys cannot be laid out anew, but
  /// can be copied for the same ranks.
  void keep_as_saved(const Grid::Rank& rank, const RankSave& save) {
    const Path folder = grid_.folder_of(rank);
    checkpoint_.templates[folder / kRankFileName] = save.file.keep(save.file.root());
    if (save.buffers)
      checkpoint_.templates[folder / kBuffersFileName] = save.buffers->keep(save.buffers->root());
  }

  /// Older releases leave out the groups for which a stage has no parameters.
  static size_t count_groups(Value optimizer) {
    size_t count = 0;
    if (optimizer.is_none()) return count;
    for (const ChainLink& link : links_in(optimizer)) count += link.groups().size();
    return count;
  }

  void require_same_save(const TorchFile& file) const {
    require_same_number({"iteration"}, file, first_);
    for (const char* key : {"tensor_model_parallel_size", "pipeline_model_parallel_size",
                            "expert_model_parallel_size", "num_layers"})
      require_same_number({"args", key}, file, first_);
  }

  /// Each file's args name the process that saved it, and the folders follow the order of those. A
  /// conversion script writes all files from one process, which tells nothing.
  void require_ranks_in_order() const {
    const std::vector<Location>& files = checkpoint_.origin.files;
    const auto misplaced = std::ranges::is_sorted_until(savers_);
    if (grid_.ep > 1 || misplaced == savers_.end() ||
        std::ssize(std::set(savers_.begin(), savers_.end())) != grid_.tp * grid_.pp)
      return;
    throw damaged(
        "{}: it was saved by rank {}, but the file before it by rank {}, so the ranks' files have "
        "changed places",
        files[misplaced - savers_.begin()], *misplaced, misplaced[-1]);
  }

  void require_whole_model(const Settings& args) const {
    const std::vector<Parameter>& parameters = checkpoint_.parameters;
    if (grid_.pp > 1 && !args.has("num_layers") &&
        std::ranges::none_of(parameters, is_final_norm, &Parameter::name)) {
      throw not_found("{}: the last pipeline stages are missing: none of the {} has the final norm",
                      folder_, grid_.pp);
    }
    const int64_t layers = count_layers(parameters);
    if (grid_.pp > 1 && args.count("num_layers").value_or(layers) != layers) {
      throw damaged("{}: the stages hold {}, but args.num_layers is {}", folder_,
                    counted(layers, "layer"), args.required_count("num_layers"))
          .with_cause(Cause::kMixedSaves);
    }
  }

  const Location& folder_;
  const std::vector<std::string>& rank_folders_;
  const ReadOptions& options_;
  TorchFile first_;
  Checkpoint checkpoint_;
  Grid grid_;
  bool is_tied_ = false;
  bool has_module_state_ = false;
  bool reads_buffers_ = false;
  /// The process that saved each file, where the args tell.
  Dims savers_;
  /// The saved optimizer with the most groups so far. It is unset if no optimizer is to be read.
  std::optional<Document> groups_;
  UnknownKeys unknown_keys_;
};

}  // namespace

Checkpoint read_megatron_torch(const Location& folder, const std::vector<std::string>& rank_folders,
                               const ReadOptions& options) {
  return reading(folder, [&] { return RankFilesReader(folder, rank_folders, options).read(); });
}

}  // namespace reshard
