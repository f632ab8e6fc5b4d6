// The blocks that language models are made of, as one table.
//
// A row says what a module is called in Megatron and in transformers, which shape it has, and how
// tensor parallelism cuts it. The rows are in the order in which Megatron registers the modules.
// So the table gives the translation in both directions, the shapes to expect, the partition rules
// and the order of an optimizer's state.
//
// All translations meet at the "common names". Those are the names that transformers gives a Llama
// or a Qwen3-MoE, in which every projection of every expert is a tensor of its own.
#pragma once

#include "models/blocks/architecture.h"

namespace reshard {

/// The length of an axis. It is `count`, times `unit` if that is set.
struct Length {
  Size count = nullptr;
  Size unit = nullptr;
};

/// One module under the common names. Megatron may fuse several of them into one.
struct Projection {
  std::string_view name;
  Length rows;
  /// It exists only in a model that has all of these.
  Features needs;
};

/// How tensor parallelism cuts a module.
enum class Split : uint8_t {
  kReplicated,
  kColumns,     ///< A column-parallel layer is cut by its outputs, and so is its bias.
  kRows,        ///< A row-parallel layer is cut by its inputs, and each rank has its whole bias.
  kUndeclared,  ///< The table gives no rule for it.
};

/// One module of Megatron's model, in the local spelling.
struct Module {
  std::string_view name;
  /// What its rows hold, from the first to the last.
  std::vector<Projection> projections;
  /// This is unset for a norm, whose weight is a vector.
  Length columns;
  Split split = Split::kReplicated;
  /// It has a bias in a model that has any of these.
  Features bias;
  /// If this is set, the rows are that many groups, each with a stretch of every projection.
  Size groups = nullptr;

  /// Gives the projections that exist in a model with these features.
  std::vector<Projection> projections_with(Features features) const;
};

/// Where in the model a block is, and how often.
enum class Place : uint8_t { kBeforeLayers, kEachLayer, kEachExpert, kAfterLayers };

struct Block {
  Place place = Place::kEachLayer;
  /// These come before a module's name, and after the name of the layer if the block is in one.
  std::string_view megatron_prefix;
  std::string_view common_prefix;
  /// A model has the block if it has all of `needs`, and none of `unless`.
  Features needs;
  std::vector<Module> modules;
  Features unless;

  bool is_in_layers() const { return place == Place::kEachLayer || place == Place::kEachExpert; }
  /// Gives a module's whole name, with '#' for the number of the layer and of the expert.
  std::string megatron_name(std::string_view module) const;
  std::string common_name(std::string_view module) const;
};

std::span<const Block> all_blocks();

inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

/// Takes parameters under the common names, and adds to `model` the features and sizes that they
/// show. Throws one error that lists each tensor that is missing, unknown or of the wrong shape.
void check_shapes(std::span<const Parameter> parameters, Architecture& model);

}  // namespace reshard
