"""Public data sets in the forms that their distributors give them."""
