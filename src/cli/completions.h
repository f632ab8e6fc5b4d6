// Completions for shells, made from the table of options.
#pragma once

#include <string>

namespace reshard::cli {

/// The script for "bash", "zsh" or "fish". Throws for any other shell.
std::string completions_for(const std::string& shell);

}  // namespace reshard::cli
