"""Drop-in replacements for other libraries' checkpoint functions."""
