// Changes of layout, which must treat a weight, its master copy and its slots alike.
#pragma once

#include <functional>

#include "core/checkpoint.h"

namespace reshard {

/// Applies `change` to each tensor that has the weight's shape. Scalars, such as a step, stay.
Parameter transformed(Parameter parameter, const std::function<Tensor(const Tensor&)>& change);

/// The same for several parameters that become one, which has the first one's names and scalars.
/// Throws Malformed unless they all have the same kinds of state.
Parameter combined(std::span<const Parameter> parts,
                   const std::function<Tensor(std::span<const Tensor>)>& combine);

/// Cuts rows off the end, or adds rows of zeros.
Parameter with_rows(const Parameter& parameter, int64_t rows);

/// In all of their weights.
int64_t count_elements(std::span<const Parameter> parameters);
/// The shape of its weight, which it must have.
const Dims& shape_of(const Parameter& parameter);

std::optional<Tensor> find_slot(const Parameter& parameter, std::string_view slot);

/// Null if there is none.
const Parameter* find_parameter(std::span<const Parameter> parameters, std::string_view name);

/// After parameters were renamed, split or fused, makes the optimizer use their new names.
void follow_new_names(Checkpoint& checkpoint);

/// The first few thousand elements, which tell one trained weight from another.
Tensor sample_of(const Tensor& tensor);
/// Whether a weight is its master copy after a cast. It goes by their samples.
bool rounds_to(const Tensor& master, const Tensor& weight);
/// Whether its weight is not stored, but is its master copy after a cast.
bool is_rounded_master(const Parameter& parameter);

inline bool is_narrow_float(const Tensor& tensor) {
  return is_floating(tensor.dtype()) && width_of(tensor.dtype()) < 4;
}

/// Of the types that a model can be loaded in, the one that most elements have.
std::optional<DType> main_dtype(std::span<const NamedTensor> weights);

}  // namespace reshard
