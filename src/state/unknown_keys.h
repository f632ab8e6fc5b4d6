// A new release of a framework announces a new layout of its optimizer with a new key. State that
// is saved beside such a key can be copied as it is, but must not be joined or cut anew.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// What is absent, empty or switched off describes nothing, and a float is no position or size.
bool could_describe_layout(Value value);

/// The refusal for such a key in a file. The caller adds the hint.
Error unknown_key_error(std::string_view file, std::string_view key);

/// Makes a parameter's master copy and its slots throw `problem` when they are read.
void withhold_state(Parameter& parameter, const Error& problem);

}  // namespace reshard
