// Operations on parameters. A change of layout must treat a weight, its master copy and its
// optimizer slots alike.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Applies `change` to each tensor that has the weight's shape. Scalars, such as a step, stay.
Parameter transformed(Parameter parameter, const std::function<Tensor(const Tensor&)>& change);

/// Makes one parameter of several, by applying `combine` to their weights, their master copies and
/// each of their slots. The result has the names and the scalars of the first part. Throws
/// Malformed unless all parts have the same kinds of state.
Parameter combined(std::span<const Parameter> parts,
                   const std::function<Tensor(std::span<const Tensor>)>& combine);

/// Gives a parameter `rows` rows, by cutting rows off the end or by adding rows of zeros.
Parameter with_rows(const Parameter& parameter, int64_t rows);

/// A parameter for each weight, with no state.
std::vector<Parameter> parameters_of(std::span<const NamedTensor> weights);

/// The total number of elements in the parameters' weights.
int64_t count_elements(std::span<const Parameter> parameters);
/// The shape of a parameter's weight. Throws Malformed if it has no weight.
const Dims& shape_of(const Parameter& parameter);

std::optional<Tensor> find_slot(const Parameter& parameter, std::string_view slot);

/// The parameter whose weight is called `name`, or null.
const Parameter* find_parameter(std::span<const Parameter> parameters, std::string_view name);

/// Gives state that has no weight to the weight of its name. The two are apart if they were saved
/// under different spellings, as the Trainer saves them, and have since been renamed alike.
void attach_loose_state(std::vector<Parameter>& parameters);

/// After parameters were renamed, split or fused, makes the optimizer use their new names.
void follow_new_names(Checkpoint& checkpoint);

/// The first few thousand elements, which are enough to tell one trained weight from another.
Tensor sample_of(const Tensor& tensor);
/// Whether casting `master` gives `weight`. Only their samples are compared.
bool rounds_to(const Tensor& master, const Tensor& weight);
/// Whether a parameter's weight is not stored, but made by casting its master copy.
bool is_rounded_master(const Parameter& parameter);

inline bool is_narrow_float(const Tensor& tensor) {
  return is_floating(tensor.dtype()) && width_of(tensor.dtype()) < 4;
}

/// The dtype that most elements of the weights have, among the floating types of 16 bits or more.
std::optional<DType> main_dtype(std::span<const NamedTensor> weights);

}  // namespace reshard
