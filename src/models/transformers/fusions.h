// Turns the tensors of files into live ones of another shape, and back. No step moves any data.
//
// These are the steps of loading. Saving undoes them in the opposite order.
//
//   ["stack"]                   Stacks each list of numbered tensors along a new first axis.
//   ["shards", SETTING]         Concatenates a list of numbered tensors, of which there are
//   SETTING.
//   ["join", AXIS]              Concatenates all tensors.
//   ["split", AXIS]             Cuts one tensor into equal parts.
//   ["split", AXIS, SETTINGS]   Cuts one tensor in the proportion of these settings.
//   ["transpose", AXIS, AXIS]   Swaps two axes.
//   ["deinterleave", AXIS]      Puts the even positions before the odd ones.
//   ["unpair", SETTING, COUNT]  Does that in each of SETTING heads, for the first COUNT tensors.
//   ["unknown", NAME]           Is refused.
#pragma once

#include "models/transformers/model.h"

namespace reshard::transformers {

/// For each of a fusion's names in files, its tensor. A stack has many tensors for each name.
using FileParts = std::vector<std::vector<Parameter>>;

/// Whether the last number in a fusion's names in files counts its pieces.
bool has_numbered_pieces(const Fusion& fusion);

// These change a weight, its master copy and its optimizer state alike, and leave the naming of the
// results to the caller. They throw Malformed if the shapes do not fit the steps, and an Error if
// the table or the config does not settle a step.

std::vector<Parameter> fused(const Model& model, const Scope& scope, const Fusion& fusion,
                             FileParts files);
FileParts unfused(const Model& model, const Scope& scope, const Fusion& fusion,
                  std::vector<Parameter> live);

Parameter with_axes_swapped(const Parameter& parameter, size_t first, size_t second);

}  // namespace reshard::transformers
