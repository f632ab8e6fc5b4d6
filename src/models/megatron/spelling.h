// The spellings of a Megatron model. They depend on the job's layers and on the format of the
// files.
#pragma once

#include "models/megatron/names.h"

namespace reshard {

/// Which modules a job builds its layers from. That decides the names of their parameters.
enum class Spelling : uint8_t {
  kLocal,              ///< Megatron core's own modules.
  kTransformerEngine,  ///< Each norm is part of the linear layer that follows it.
  kGroupedExperts,     ///< Like Transformer Engine's, and a layer's experts share their modules.
  kLegacy,             ///< The model from before Megatron core.
};

Spelling spelling_of(std::span<const Parameter> parameters);

/// Renames from any spelling to the local one. A legacy model needs `modernize_qkv` first. The
/// names of a vision tower stay as they are, here and below.
void spell_as_local(std::vector<Parameter>& parameters);
/// Does so only for attention, MLPs and experts in a plain model's decoder. Digests go by these
/// names, so they must stay as they are.
void spell_decoder_as_local(std::vector<Parameter>& parameters);
/// Renames from the local spelling to any other but the legacy one.
void spell_as(Spelling spelling, std::vector<Parameter>& parameters);
/// Renames from the local spelling to the keys under which a job of `spelling` saves in torch_dist.
void spell_as_stored(Spelling spelling, std::vector<Parameter>& parameters);
/// Gives a name within a layer as it would be if the layer's experts had modules of their own.
std::string with_own_expert_modules(std::string_view name);

/// Brings the rows of a legacy model's QKV weights from the order of `version` into today's.
void modernize_qkv(std::vector<Parameter>& parameters, double version, int64_t heads);

/// Gives the modules that save an `_extra_state` and are made together with this parameter.
std::vector<std::string> modules_with_state(const std::string& name, Spelling spelling);

}  // namespace reshard
