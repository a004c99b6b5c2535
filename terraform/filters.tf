# A group's filter, as the very text that the library makes. Another text would replace the subscription.

locals {
  escapes = merge(
    { "\\" = "\\\\", "\"" = "\\\"" },
    { for code in range(32) : jsondecode(format("\"\\u%04x\"", code)) => format("\\u%04x", code) },
  )

  quoted = {
    for text in distinct(flatten([for group in local.listed_groups : [keys(group.filter), values(group.filter)]])) :
    text => "\"${join("", [for character in regexall("(?s).", text) : lookup(local.escapes, character, character)])}\""
    if text != null
  }

  # For each attribute, the terms of which one must hold. try() lets a null get as far as checks.tf.
  filter_terms = {
    for id, group in local.groups : id => [
      for key, values in group.filter : [
        for value in try(sort(distinct(values)), []) : format(
          "attributes.%s = %s",
          can(regex("^[A-Za-z_][A-Za-z0-9_-]*$", key)) && !contains(["AND", "OR", "NOT"], key) ? key : local.quoted[key],
          local.quoted[value],
        )
      ]
    ]
  }

  filters = {
    for id, terms in local.filter_terms : id => join(" AND ", [
      for choices in terms : format(length(choices) > 1 && length(terms) > 1 ? "(%s)" : "%s", join(" OR ", choices))
    ])
  }
}
