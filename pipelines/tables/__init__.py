"""Tables of features. Only `detection` and `schema` can be imported without importing pandas."""
