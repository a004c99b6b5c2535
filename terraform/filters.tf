# A group's filter, as the very text that the library makes. Another text would replace the subscription.

locals {
  # try() lets a null get as far as checks.tf.
  choices = {
    for id, group in local.groups : id => { for key, values in group.filter : key => try(sort(distinct(values)), []) }
  }

  escapes = merge(
    { "\\" = "\\\\", "\"" = "\\\"" },
    { for code in range(32) : jsondecode(format("\"\\u%04x\"", code)) => format("\\u%04x", code) },
  )

  quoted = {
    for text in distinct(flatten([for filter in values(local.choices) : [keys(filter), values(filter)]])) :
    text => "\"${join("", [for character in regexall("(?s).", text) : lookup(local.escapes, character, character)])}\""
  }

  # For each attribute, the terms of which one must hold.
  filter_terms = {
    for id, filter in local.choices : id => [
      for key, values in filter : [
        for value in values : format(
          "attributes.%s = %s",
          can(regex("^[A-Za-z_][A-Za-z0-9_-]*$", key)) && !contains(["AND", "OR", "NOT"], key) ? key : local.quoted[key],
          local.quoted[value],
        )
      ]
    ]
  }

  filters = {
    for id, terms in local.filter_terms : id => join(" AND ", [
      for either in terms : format(length(either) > 1 && length(terms) > 1 ? "(%s)" : "%s", join(" OR ", either))
    ])
  }
}
