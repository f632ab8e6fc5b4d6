// The blocks that language models are made of, as one table.
//
// A row says what a module is called in Megatron and in transformers, which shape it has, and how
// tensor parallelism cuts it. The rows are in the order in which Megatron registers the modules.
// So the table gives the translation in both directions, the shapes to expect, the partition rules
// and the order of an optimizer's state.
//
// All translations meet at the "common names". Those are mostly the names that transformers gives a
// Llama or a DeepSeek, in which every projection of every expert is a tensor of its own.
//
// In each name, a '@' stands for "weight" or "bias". A name without one is that of a parameter.
#pragma once

#include "models/blocks/architecture.h"

namespace reshard {

/// The length of an axis. It is one of the model's sizes, or follows from several.
struct Length {
  Length() = default;
  constexpr Length(Size own) : size(own) {}  // NOLINT(*-explicit-*): tables list sizes as lengths.
  constexpr explicit Length(int64_t (*function)(const Architecture&)) : derive(function) {}

  Size size = nullptr;
  int64_t (*derive)(const Architecture&) = nullptr;

  bool is_set() const { return size != nullptr || derive != nullptr; }
  int64_t in(const Architecture& model) const {
    return size != nullptr ? model.*size : derive(model);
  }
  bool operator==(const Length&) const = default;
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
  kUndeclared,  ///< That depends on the model. See rules/megatron.cc.
};

/// One module of Megatron's model, in the local spelling.
struct Module {
  std::string_view name;
  /// What its rows hold, from the first to the last.
  std::vector<Projection> projections;
  /// The further axes of its weight. A norm has none.
  std::vector<Length> columns;
  Split split = Split::kReplicated;
  /// It has a bias in a model that has any of these.
  Features bias;
  /// If this is set, the rows are that many groups, each with a stretch of every projection.
  Size groups = nullptr;
  /// Whether it is a norm whose weight is less by 1 in a model with zero-centred norms.
  bool is_norm = false;

  /// Gives the projections that exist in a model with these features.
  std::vector<Projection> projections_with(Features features) const;
};

/// Where in the model a block is, and how often.
enum class Place : uint8_t {
  kBeforeLayers,
  kEachLayer,  ///< A step of multi-token prediction has a layer too.
  kEachExpert,
  kAfterLayers,
  kBeforeMtpLayer,
  kAfterMtpLayer,
  kHead,
};

struct Block {
  Place place = Place::kEachLayer;
  /// These come before a module's name, and after the name of the layer if the block is in one.
  std::string_view megatron_prefix;
  std::string_view common_prefix;
  /// A model, or one of its layers, has the block if it has all of `needs` and none of `unless`.
  Features needs;
  std::vector<Module> modules;
  Features unless;

  bool is_in_layers() const { return place == Place::kEachLayer || place == Place::kEachExpert; }
  bool is_around_mtp_layer() const {
    return place == Place::kBeforeMtpLayer || place == Place::kAfterMtpLayer;
  }
  bool is_in(Features features) const {
    return features.has_all(needs) && !features.has_any(unless);
  }
  /// Gives a module's name within its layer, if it has one. A '#' stands for an expert's number.
  std::string megatron_name(std::string_view module) const;
  std::string common_name(std::string_view module) const;
};

std::span<const Block> all_blocks();

/// The common names of the two stacks of layers.
inline constexpr std::string_view kLayerStack = "model.layers.";
inline constexpr std::string_view kMtpStack = "mtp.layers.";
inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

/// A name in a stack of layers, taken apart.
struct InStack {
  int64_t layer = 0;
  /// What follows the layer's number and its dot.
  std::string_view rest;
};
std::optional<InStack> in_stack(std::string_view stack, std::string_view name);

/// Takes parameters under the common names, and adds to `model` the features and sizes that they
/// show. Throws one error that lists each tensor that is missing, unknown or of the wrong shape.
void check_shapes(std::span<const Parameter> parameters, Architecture& model);

}  // namespace reshard
