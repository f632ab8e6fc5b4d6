#include "base/error.h"

#include "base/text.h"

namespace reshard {

Error::Error(ErrorKind kind, std::string message) : kind_(kind), message_(std::move(message)) {
  compose_text();
}

Error Error::with_hint(std::string hint) const {
  Error error = *this;
  error.hint_ = std::move(hint);
  error.compose_text();
  return error;
}

Error Error::with_details(std::vector<std::string> details) const {
  Error error = *this;
  error.details_ = std::move(details);
  error.compose_text();
  return error;
}

void Error::compose_text() {
  text_ = printable(message_);
  constexpr size_t kMostShown = 100;
  for (const std::string& detail : std::span(details_).first(std::min(details_.size(), kMostShown)))
    text_ += "\n  " + printable(detail);
  if (details_.size() > kMostShown)
    text_ += formatted("\n  and {} more", details_.size() - kMostShown);
  if (!hint_.empty()) text_ += "\nhint: " + printable(hint_);
}

}  // namespace reshard
