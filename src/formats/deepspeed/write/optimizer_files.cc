#include "containers/torch/save.h"
#include "engine/read/gather.h"
#include "formats/deepspeed/unknown_layout.h"
#include "formats/deepspeed/write/write.h"
#include "state/parameters.h"

namespace reshard::deepspeed {
namespace {

using Fields = std::initializer_list<std::pair<std::string_view, Value>>;

class StateWriter {
 public:
  StateWriter(const Checkpoint& rank, std::span<const Flat> flats, const ResumingJob& job,
              int64_t data_rank)
      : rank_(rank),
        flats_(flats),
        job_(job),
        data_rank_(data_rank),
        source_(template_of(rank, kOptimizerTemplate)) {}

  Layout lay_out() && {
    for (const Flat& flat : flats_) add(flat);
    const Value saved = arena_.dict();
    if (!job_.has_bf16_optimizer) add_scaling(saved);
    const Value inner = arena_.dict({{"state", states_}, {"param_groups", groups()}});
    if (job_.is_stage3()) {
      put(saved, {{"partition_count", arena_.integer(job_.data_ranks)},
                  {"optimizer_state_dict", inner},
                  {"fp32_flat_groups", masters_}});
    } else {
      put(saved, {{"base_optimizer_state", inner},
                  {"single_partition_of_fp32_groups", masters_},
                  {"group_paddings", paddings_},
                  {"partition_count", counts_},
                  {"ds_version", job_.fields.get("ds_version")},
                  {"param_slice_mappings", mappings_}});
      if (job_.lists_gaps) put(saved, {{"param_alignment_paddings", gaps_}});
      // A saved clip_grad overrides the job's, so none is made up.
      if (source_.has("clip_grad")) put(saved, {{"clip_grad", source_.get("clip_grad")}});
      if (source_.has("universal_checkpoint_info"))
        put(saved, {{"universal_checkpoint_info", universal_info_of(rank_).document().root}});
    }
    // Carry over unknown keys: the reader has refused any that could describe a layout. A Universal
    // source, which has param_groups at this level, is skipped.
    for (const auto& [key, value] : source_.document().root.fields()) {
      if (key.is(Value::Kind::kString) && !is_known_state_key(key.text()) &&
          !source_.has("param_groups"))
        arena_.insert(saved, key, value);
    }
    return saver_.lay_out(arena_.with(job_.fields.document().root, "optimizer_state_dict", saved));
  }

 private:
  /// The expert rank and the slice of `flat` that belong to this data-parallel rank.
  std::pair<int64_t, int64_t> place_in(const Flat& flat) const {
    const int64_t expert_ranks = std::ssize(flat.members);
    for (int64_t expert_rank = 0; expert_rank < expert_ranks; ++expert_rank) {
      for (const int64_t slice : {data_rank_ / expert_ranks, data_rank_ % flat.slices}) {
        if (rank_with_slice(job_.fields, expert_rank, expert_ranks, slice, flat.slices) ==
            data_rank_)
          return {expert_rank, slice};
      }
    }
    return {0, 0};
  }

  void add(const Flat& flat) {
    const auto [expert_rank, slice] = place_in(flat);
    const std::vector<const Parameter*>& members = flat.members[expert_rank];
    const Partition& partition = flat.partition;
    const int64_t used = partition.used_numel(slice);
    const auto masters =
        mapped(members, [](const Parameter* member) { return member->master.value(); });
    const Tensor master = partition.slice_of(masters, slice);
    add_slots(flat, members, slice);
    arena_.append(masters_,
                  saver_.value_of(job_.has_bf16_optimizer ? master : master.narrow(0, 0, used),
                                  "the master weights"));
    if (job_.is_stage3()) return;

    int64_t padding = partition.slice_numel() - used;
    if (job_.has_bf16_optimizer) {
      // BF16_Optimizer records all of the padding on the last rank.
      padding = 0;
      for (int64_t any = 0; slice == flat.slices - 1 && any < flat.slices; ++any)
        padding += partition.slice_numel() - partition.used_numel(any);
    }
    arena_.append(paddings_, arena_.integer(padding));
    arena_.append(counts_, arena_.integer(flat.slices));
    arena_.append(gaps_, arena_.integers(flat.gaps));
    arena_.append(mappings_, fragments_in(flat, slice));
  }

  void add_slots(const Flat& flat, std::span<const Parameter* const> members, int64_t slice) {
    const Value state = arena_.dict();
    for (const auto& [slot, first] : members[0]->slots) {
      std::vector<Tensor> tensors;
      for (const Parameter* member : members)
        tensors.push_back(slot_of(*member, slot, members[0]->slots.size()));
      if (!is_counter(slot)) {
        arena_.insert(state, slot, saver_.value_of(flat.partition.slice_of(tensors, slice), slot));
      } else if (is_floating(first.dtype())) {
        arena_.insert(state, slot, saver_.value_of(first.untied(), slot));
      } else {
        arena_.insert(state, slot, arena_.integer(static_cast<int64_t>(read_numbers(first).at(0))));
      }
    }
    if (!members[0]->slots.empty())
      arena_.insert(states_, arena_.integer(std::ssize(masters_.items())), state);
  }

  static Tensor slot_of(const Parameter& member, const std::string& slot, size_t slots) {
    const std::optional<Tensor> tensor = find_slot(member, slot);
    if (tensor && member.slots.size() == slots &&
        (is_counter(slot) || tensor->shape() == member.master.value().shape()))
      return *tensor;
    throw unsupported(
        "ZeRO needs the same slots, in the weight's shape, for all of a group, and '{}' of '{}' "
        "does not fit",
        slot, member.optimizer_name)
        .with_hint(message("pass {}", option::kOptimizer(false)));
  }

  Value fragments_in(const Flat& flat, int64_t slice) {
    const Value fragments = arena_.call(arena_.global("collections", "OrderedDict"), {});
    for (size_t i = 0; i < flat.members[0].size(); ++i) {
      const auto [start, numel] = flat.partition.fragment(i, slice);
      if (numel == 0) continue;
      arena_.insert(fragments, flat.members[0][i]->optimizer_name,
                    instance("deepspeed.utils.tensor_fragment", "fragment_address",
                             {{"numel", arena_.integer(numel)}, {"start", arena_.integer(start)}}));
    }
    return fragments;
  }

  Value groups() {
    std::map<size_t, Dims> numbers;
    for (int64_t i = 0; i < std::ssize(flats_); ++i) numbers[flats_[i].group].push_back(i);
    // Stage 3 keeps a group whose parameters are all frozen.
    for (size_t group = 0;
         job_.is_stage3() && rank_.optimizer && group < rank_.optimizer->groups.size(); ++group)
      numbers.try_emplace(group);
    const Value list = arena_.list();
    for (const auto& [group, own] : numbers) {
      const Value settings =
          rank_.optimizer ? rank_.optimizer->groups[group].settings.root : Value();
      arena_.append(list, arena_.with(settings, "params", arena_.integers(own)));
    }
    return list;
  }

  /// The saved scaler replaces the job's, so it must be of the kind that the job's dtype needs.
  void add_scaling(Value saved) {
    const bool is_half = job_.dtype == DType::kFloat16;
    const bool was_half = training_dtype(model_file_of(rank_)) == DType::kFloat16;
    if (source_.has("loss_scaler") && is_half == was_half) {
      for (const char* key : {"loss_scaler", "dynamic_loss_scale", "overflow"})
        put(saved, {{key, source_.get(key)}});
    } else {
      put(saved, {{"loss_scaler", new_scaler(is_half)},
                  {"dynamic_loss_scale", Arena::boolean(is_half)},
                  {"overflow", Arena::boolean(false)}});
    }
    put(saved,
        {{"zero_stage", arena_.call(arena_.global("deepspeed.runtime.zero.config", "ZeroStageEnum"),
                                    {arena_.integer(job_.zero_stage)})}});
  }

  /// A loss scaler with DeepSpeed's default settings.
  Value new_scaler(bool is_dynamic) {
    constexpr std::string_view kModule = "deepspeed.runtime.fp16.loss_scaler";
    const Value dynamic = Arena::boolean(is_dynamic);
    if (!is_dynamic)
      return instance(kModule, "LossScaler", {{"cur_scale", arena_.real(1)}, {"dynamic", dynamic}});
    return instance(kModule, "DynamicLossScaler",
                    {{"cur_scale", arena_.real(65536)},
                     {"dynamic", dynamic},
                     {"cur_iter", arena_.integer(0)},
                     {"last_overflow_iter", arena_.integer(-1)},
                     {"scale_factor", arena_.real(2)},
                     {"scale_window", arena_.integer(1000)},
                     {"min_scale", arena_.integer(1)},
                     {"delayed_shift", arena_.integer(2)},
                     {"cur_hysteresis", arena_.integer(2)},
                     {"consecutive_hysteresis", Arena::boolean(false)},
                     {"raise_error_at_min_scale", Arena::boolean(true)},
                     {"dtype", arena_.global("torch", "float16")}});
  }

  Value instance(std::string_view module_name, std::string_view name, Fields fields) {
    const Value object =
        arena_.object(Object::Made::kByNew, arena_.global(module_name, name), arena_.tuple({}));
    Arena::set_state(object, arena_.dict(fields));
    return object;
  }

  void put(Value mapping, Fields fields) {
    for (const auto& [key, value] : fields) arena_.insert(mapping, key, value);
  }

  const Checkpoint& rank_;
  std::span<const Flat> flats_;
  const ResumingJob& job_;
  int64_t data_rank_;
  Settings source_;
  TorchSaver saver_;
  Arena& arena_ = saver_.arena();
  Value states_ = arena_.dict();
  Value masters_ = arena_.list();
  Value paddings_ = arena_.list();
  Value counts_ = arena_.list();
  Value gaps_ = arena_.list();
  Value mappings_ = arena_.list();
};

}  // namespace

Layout lay_out_optimizer_file(const Checkpoint& rank, std::span<const Flat> flats,
                              const ResumingJob& job, int64_t data_rank) {
  return StateWriter(rank, flats, job, data_rank).lay_out();
}

}  // namespace reshard::deepspeed
