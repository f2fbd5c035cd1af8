// The fields of a config that a caller has pinned.
#pragma once

#include "op/fields.hpp"

namespace kachel::detail::op {

/// Every family takes this name beside its own fields. It asks that a row's bits depend on nothing but that row, and
/// not on the number of rows, its neighbours or its place.
inline constexpr std::string_view kBatchInvariant = "batch_invariant";

/// Whether a caller's config asks for that. The other names are left for the family's Constraints to check.
bool asks_for_batch_invariance(std::string_view text);

/// Whether a caller's config has this name. An operator with several families chooses among them by that.
bool names_field(std::string_view text, std::string_view field);

/// It keeps only numbers, so none of the caller's text gets any further.
class Pins {
 public:
  bool empty() const { return pinned_.empty() && !batch_invariant_; }
  bool pins_any() const { return !pinned_.empty(); }
  bool pins(std::string_view field) const { return pins_any() && is_pinned(field); }
  bool batch_invariant() const { return batch_invariant_; }

  /// Lets two fields change places.
  void exchange(std::string_view one, std::string_view other);
  /// Turns a flag's value around, if it is pinned.
  void negate(std::string_view flag);

 protected:
  /// Throws BadCall for an unknown field or a malformed value.
  Pins(const FieldList& list, std::string_view text);

  void set_in(void* config) const;
  bool hold_in(const void* config) const;

 private:
  struct Pin {
    const Field* field;
    std::int64_t value;
  };

  bool is_pinned(std::string_view field) const;
  void add(std::string_view name, std::string_view value);
  void add(const Field& field, std::string_view value);

  const FieldList* list_;
  std::vector<Pin> pinned_;
  bool batch_invariant_ = false;
};

template <class Config>
class Constraints : public Pins {
 public:
  Constraints() : Constraints("") {}
  /// Reads such as "async=0,tile=16x128x256".
  explicit Constraints(std::string_view text) : Pins(fields_of<Config>(), text) {}

  void apply_to(Config& config) const { set_in(&config); }
  bool allow(const Config& config) const { return hold_in(&config); }
};

/// Drops the `unstable.` fields that the list no longer has from a config's text.
std::string without_retired_fields(const FieldList& list, std::string_view text);

}  // namespace kachel::detail::op
