"""The screens and their keys. The selected run can be steered from any page, under the same header."""
